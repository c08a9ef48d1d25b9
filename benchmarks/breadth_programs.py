"""Numerical programs, written as their users would write them.

Each maker takes one size, and returns a function with its arguments.
"""

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn, rand, randint, randn

from breadth_cases import Call, Case, collector

_cases: dict[str, Case] = {}
PROGRAMS: Mapping[str, Case] = _cases
case = collector(_cases)


def gaussian(taps: int, sigma: float) -> Tensor:
    weights = torch.exp(-((torch.arange(taps) - taps // 2) ** 2) / (2 * sigma**2))
    return weights / weights.sum()


def bytes_of(*shape: int) -> Tensor:
    return randint(256, shape, dtype=torch.uint8)


# Vision


@case(48, 192)
def warp_features(n: int) -> Call:
    def warp(features: Tensor, flow: Tensor) -> Tensor:
        ys, xs = torch.meshgrid(torch.linspace(-1, 1, n), torch.linspace(-1, 1, n), indexing="ij")
        grid = torch.stack([xs, ys], -1) + flow.permute(0, 2, 3, 1)
        return F.grid_sample(features, grid, align_corners=True)

    return warp, (randn(2, 32, n, n), randn(2, 2, n, n) * 0.02)


@case(360, 1080)
def resize_photo(n: int) -> Call:
    mean, std = rand(3, 1, 1), rand(3, 1, 1) + 0.5

    def prepare(photo: Tensor) -> Tensor:
        image = photo.permute(2, 0, 1)[None].float() / 255
        return (F.interpolate(image, (224, 224), mode="bilinear", antialias=True) - mean) / std

    return prepare, (bytes_of(n, n * 16 // 9, 3),)


@case(100, 1500, (0,), (0,))
def box_overlaps(n: int) -> Call:
    def iou(a: Tensor, b: Tensor) -> Tensor:
        area_a, area_b = ((x[:, 2] - x[:, 0]) * (x[:, 3] - x[:, 1]) for x in (a, b))
        low = torch.max(a[:, None, :2], b[:, :2])
        high = torch.min(a[:, None, 2:], b[:, 2:])
        sides = (high - low).clamp(min=0)
        shared = sides[..., 0] * sides[..., 1]
        return shared / (area_a[:, None] + area_b - shared)

    def boxes(count: int) -> Tensor:
        corner = rand(count, 2)
        return torch.cat([corner, corner + rand(count, 2) + 0.1], 1)

    return iou, (boxes(n), boxes(n * 2 // 3))


@case(128, 1024)
def sobel_edges(n: int) -> Call:
    across = torch.tensor([[-1.0, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    filters = torch.stack([across, across.T])[:, None]

    def edges(image: Tensor) -> Tensor:
        gray = 0.299 * image[:, :1] + 0.587 * image[:, 1:2] + 0.114 * image[:, 2:]
        return F.conv2d(gray, filters, padding=1).square().sum(1).sqrt()

    return edges, (rand(1, 3, n, n),)


@case(128, 1024)
def unsharp_mask(n: int) -> Call:
    taps = gaussian(9, 2).repeat(3, 1, 1)

    def sharpen(image: Tensor) -> Tensor:
        padded = F.pad(image, (4, 4, 4, 4), mode="reflect")
        blurred = F.conv2d(F.conv2d(padded, taps[:, :, None], groups=3), taps[..., None], groups=3)
        return (image + 1.5 * (image - blurred)).clamp(0, 1)

    return sharpen, (rand(1, 3, n, n),)


@case(128, 1280)
def harris_corners(n: int) -> Call:
    def response(image: Tensor) -> Tensor:
        dx = (image[1:-1, 2:] - image[1:-1, :-2]) / 2
        dy = (image[2:, 1:-1] - image[:-2, 1:-1]) / 2
        xx, yy, xy = (F.avg_pool2d(x[None], 3, 1)[0] for x in (dx * dx, dy * dy, dx * dy))
        return xx * yy - xy**2 - 0.04 * (xx + yy) ** 2

    return response, (rand(n, n),)


@case(96, 768, (0, 1))
def rgb_to_hsv(n: int) -> Call:
    def convert(image: Tensor) -> Tensor:
        r, g, b = image.unbind(-1)
        high, low = image.amax(-1), image.amin(-1)
        span = high - low + 1e-8
        hue = torch.where(high == r, (g - b) / span, 2 + (b - r) / span)
        hue = torch.where(high == b, 4 + (r - g) / span, hue)
        return torch.stack([hue / 6 % 1, span / (high + 1e-8), high], -1)

    return convert, (rand(n, n + 32, 3),)


@case(16, 64)
def segmentation_labels(n: int) -> Call:
    def labels(logits: Tensor) -> Tensor:
        full = F.interpolate(logits, scale_factor=8, mode="bilinear", align_corners=False)
        return full.softmax(1).amax(1)

    return labels, (randn(1, 21, n, n),)


@case(28, 112)
def channels_last_scale(n: int) -> Call:
    return lambda x, s: (x.permute(0, 2, 3, 1) * s).contiguous(), (randn(4, 64, n, n), randn(64))


@case(64, 512)
def structural_similarity(n: int) -> Call:
    window = torch.outer(gaussian(7, 1.5), gaussian(7, 1.5)).repeat(3, 1, 1, 1)

    def ssim(a: Tensor, b: Tensor) -> Tensor:
        def blur(x: Tensor) -> Tensor:
            return F.conv2d(x, window, groups=3)

        mean_a, mean_b = blur(a), blur(b)
        var_a, var_b = blur(a * a) - mean_a**2, blur(b * b) - mean_b**2
        covariance = blur(a * b) - mean_a * mean_b
        above = (2 * mean_a * mean_b + 1e-4) * (2 * covariance + 9e-4)
        return (above / ((mean_a**2 + mean_b**2 + 1e-4) * (var_a + var_b + 9e-4))).mean()

    image = rand(1, 3, n, n)
    return ssim, (image, image + 0.1 * randn(1, 3, n, n))


@case(20, 80)
def decode_detections(n: int) -> Call:
    anchors = rand(1, 3, 1, 1, 2) * 100

    def decode(head: Tensor) -> Tensor:
        y = head.view(1, 3, 85, n, n).permute(0, 1, 3, 4, 2).sigmoid()
        cells = torch.stack(torch.meshgrid(torch.arange(n), torch.arange(n), indexing="xy"), -1)
        centres = (y[..., :2] * 2 - 0.5 + cells) * 8
        sizes = (y[..., 2:4] * 2) ** 2 * anchors
        return torch.cat([centres, sizes, y[..., 4:]], -1).view(1, -1, 85)

    return decode, (randn(1, 255, n, n),)


@case(32, 128)
def stereo_cost_volume(n: int) -> Call:
    def correlate(left: Tensor, right: Tensor) -> Tensor:
        padded = F.pad(right, (11, 0))
        costs = [(left * padded[..., 11 - d : 11 - d + 2 * n]).mean(1) for d in range(12)]
        return (torch.stack(costs, 1).softmax(1) * torch.arange(12).view(1, -1, 1, 1)).sum(1)

    return correlate, (randn(1, 32, n, 2 * n), randn(1, 32, n, 2 * n))


# Audio and signal processing


@case(1024, 16384)
def spectral_filter(n: int) -> Call:
    def apply(x: Tensor, response: Tensor) -> Tensor:
        return torch.fft.irfft(torch.fft.rfft(x) * response, n)

    return apply, (randn(32, n), rand(n // 2 + 1))


@case(16_000, 320_000)
def mel_cepstrum(n: int) -> Call:
    window, mel, cosines = torch.hann_window(512), rand(257, 40), randn(40, 13)

    def mfcc(sound: Tensor) -> Tensor:
        emphasized = torch.cat([sound[:1], sound[1:] - 0.97 * sound[:-1]])
        power = torch.stft(emphasized, 512, 160, window=window, return_complex=True).abs() ** 2
        return torch.log(power.T @ mel + 1e-6) @ cosines

    return mfcc, (randn(n),)


@case(16_000, 1_000_000, (0,))
def mu_law(n: int) -> Call:
    def round_trip(x: Tensor) -> Tensor:
        y = torch.sign(x) * torch.log1p(255 * x.abs()) / math.log(256)
        return torch.sign(y) * (256 ** y.abs() - 1) / 255

    return round_trip, (rand(n) * 2 - 1,)


@case(16_000, 480_000)
def decimate(n: int) -> Call:
    taps = (torch.sinc(torch.arange(-24, 25) / 3) * torch.hann_window(49) / 3).view(1, 1, -1)
    return lambda x: F.conv1d(x[:, None], taps, stride=3, padding=24)[:, 0], (randn(2, n),)


@case(16_000, 960_000)
def voice_features(n: int) -> Call:
    def features(sound: Tensor) -> Tensor:
        frames = sound.unfold(0, 400, 160)
        level = 10 * torch.log10(frames.pow(2).mean(1) + 1e-10)
        crossings = (frames[:, 1:] * frames[:, :-1] < 0).float().mean(1)
        return torch.stack([level, crossings], 1)

    return features, (randn(n),)


@case(4096, 200_000, (2,))
def fir_filter(n: int) -> Call:
    taps = randn(1, 1, 63)
    return lambda x: F.conv1d(x, taps, padding=31), (randn(8, 1, n),)


@case(64, 512)
def wiener_deblur(n: int) -> Call:
    def deblur(image: Tensor, blur: Tensor) -> Tensor:
        h = torch.fft.rfft2(blur)
        return torch.fft.irfft2(torch.fft.rfft2(image) * h.conj() / (h.abs() ** 2 + 0.1), (n, n))

    return deblur, (rand(3, n, n), rand(n, n) / n)


@case(8192, 262_144)
def welch_spectrum(n: int) -> Call:
    window = torch.hann_window(256)

    def density(x: Tensor) -> Tensor:
        segments = x.unfold(1, 256, 128)
        segments = segments - segments.mean(-1, keepdim=True)
        return torch.fft.rfft(segments * window).abs().square().mean(1)

    return density, (randn(4, n),)


@case(2000, 100_000)
def demodulate(n: int) -> Call:
    def phase_steps(i: Tensor, q: Tensor) -> Tensor:
        z = torch.complex(i, q) * torch.exp(-0.3j * torch.arange(n))
        return torch.angle(z[:, 1:] * z[:, :-1].conj()).cos()

    return phase_steps, (randn(4, n), randn(4, n))


# Graphs and point clouds


@case(1000, 30_000, (0,), (1,))
def graph_convolution(n: int) -> Call:
    def propagate(x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        degree = x.new_ones(x.shape[0]).index_add(0, target, x.new_ones(target.shape))
        norm = degree.pow(-0.5)
        messages = x[source] * (norm[source] * norm[target])[:, None]
        return torch.zeros_like(x).index_add(0, target, messages).relu()

    return propagate, (randn(n, 64), randint(n, (2, 8 * n)))


@case(1000, 20_000)
def graph_attention(n: int) -> Call:
    def attend(x: Tensor, left: Tensor, right: Tensor, edges: Tensor) -> Tensor:
        source, target = edges
        scores = F.leaky_relu((x * left).sum(-1)[source] + (x * right).sum(-1)[target], 0.2).exp()
        totals = torch.zeros(n, 4).index_add(0, target, scores)
        shares = scores / totals[target]
        return torch.zeros_like(x).index_add(0, target, x[source] * shares[..., None])

    return attend, (randn(n, 4, 16), randn(4, 16) / 4, randn(4, 16) / 4, randint(n, (2, 8 * n)))


@case(2000, 100_000)
def page_rank(n: int) -> Call:
    def ranks(source: Tensor, target: Tensor) -> Tensor:
        degree = torch.zeros(n).scatter_add(0, source, torch.ones(source.shape)).clamp(min=1)
        rank = torch.full((n,), 1 / n)
        for _ in range(5):
            rank = 0.15 / n + 0.85 * torch.zeros(n).scatter_add(0, target, (rank / degree)[source])
        return rank

    return ranks, (randint(n, (8 * n,)), randint(n, (8 * n,)))


@case(256, 2048, (1,), (1,))
def chamfer_distance(n: int) -> Call:
    def chamfer(a: Tensor, b: Tensor) -> Tensor:
        squares = (a[:, :, None] - b[:, None]).pow(2).sum(-1)
        return squares.min(2).values.mean(1) + squares.min(1).values.mean(1)

    return chamfer, (randn(2, n, 3), randn(2, n, 3))


@case(2000, 200_000)
def mesh_normals(n: int) -> Call:
    def normals(vertices: Tensor, faces: Tensor) -> Tensor:
        a, b, c = vertices[faces].unbind(1)
        return F.normalize(torch.cross(b - a, c - a, dim=1), dim=1)

    return normals, (randn(n, 3), (randint(n, (2 * n, 1)) + torch.tensor([0, 1, 7])) % n)


# Recommendation


@case(64, 2048)
def embedding_bag(n: int) -> Call:
    bag = nn.EmbeddingBag(100_000, 64, mode="mean").requires_grad_(False)
    offsets = torch.cat([torch.zeros(1).long(), randint(30 * n, (n - 1,)).sort().values])
    return bag, (randint(100_000, (30 * n,)), offsets)


@case(64, 4096, (0,))
def factorization_machine(n: int) -> Call:
    vectors, weights = randn(50_000, 16) / 4, randn(50_000, 1)

    def score(ids: Tensor) -> Tensor:
        v = F.embedding(ids, vectors)
        pairs = 0.5 * (v.sum(1) ** 2 - (v**2).sum(1)).sum(1)
        return torch.sigmoid(F.embedding(ids, weights).sum((1, 2)) + pairs)

    return score, (randint(50_000, (n, 26)),)


@case(32, 2048)
def dot_interaction(n: int) -> Call:
    rows, columns = torch.triu_indices(27, 27, 1)

    def interact(dense: Tensor, sparse: Tensor) -> Tensor:
        features = torch.cat([dense[:, None], sparse], 1)
        return torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1)

    return interact, (randn(n, 32), randn(n, 26, 32))


@case(32, 512, (0,), (0,))
def cross_entropy(n: int) -> Call:
    return F.cross_entropy, (randn(n, 10_000), randint(10_000, (n,)))


@case(2000, 100_000)
def similar_items(n: int) -> Call:
    def best(query: Tensor, items: Tensor) -> Tensor:
        return F.cosine_similarity(query[None], items).topk(10).values

    return best, (randn(96), randn(n, 96))


# Simulation


@case(128, 1500, (0,), (0,))
def gravity(n: int) -> Call:
    def accelerations(positions: Tensor, masses: Tensor) -> Tensor:
        d = positions[None] - positions[:, None]
        strength = masses * ((d**2).sum(-1) + 0.01) ** -1.5
        return (d * strength[..., None]).sum(1)

    return accelerations, (randn(n, 3), rand(n))


@case(128, 1536)
def heat_equation(n: int) -> Call:
    def advance(u: Tensor) -> Tensor:
        for _ in range(4):
            new = u.clone()
            new[1:-1, 1:-1] += 0.2 * (
                u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
            )
            u = new
        return u

    return advance, (rand(n, n),)


@case(24, 128)
def wave_equation(n: int) -> Call:
    def advance(u: Tensor, before: Tensor, speed: Tensor) -> Tensor:
        laplacian = sum(u.roll(step, axis) for axis in range(3) for step in (1, -1)) - 6 * u
        return 2 * u - before + speed**2 * laplacian

    return advance, (randn(n, n, n), randn(n, n, n), rand(n, n, n))


@case(128, 2048, (0, 1))
def game_of_life(n: int) -> Call:
    def advance(board: Tensor) -> Tensor:
        rows = board + board.roll(1, 0) + board.roll(-1, 0)
        around = rows + rows.roll(1, 1) + rows.roll(-1, 1) - board
        return ((around == 3) | (board == 1) & (around == 2)).to(torch.uint8)

    return advance, (randint(2, (n, n), dtype=torch.uint8),)


@case(125, 1331)
def lennard_jones(n: int) -> Call:
    side = round(n ** (1 / 3))

    def energy(positions: Tensor) -> Tensor:
        d = positions[:, None] - positions[None]
        r = (d - side * torch.round(d / side)).norm(dim=-1) + torch.eye(n) * 1e3
        return torch.where(r < 2.5, 4 * (r**-12 - r**-6), 0).sum() / 2

    lattice = torch.cartesian_prod(*[torch.arange(side).float()] * 3)
    return energy, (lattice + 0.05 * randn(n, 3),)


@case(64, 512)
def lattice_boltzmann(n: int) -> Call:
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    c, w = torch.tensor(moves).float(), torch.tensor([16.0, 4, 4, 4, 4, 1, 1, 1, 1]) / 36

    def advance(f: Tensor) -> Tensor:
        density = f.sum(-1, keepdim=True)
        velocity = f @ c / density
        cu = 3 * velocity @ c.T
        balance = density * w * (1 + cu + cu**2 / 2 - 1.5 * (velocity**2).sum(-1, keepdim=True))
        f = f + 1.2 * (balance - f)
        return torch.stack([f[..., i].roll(move, (0, 1)) for i, move in enumerate(moves)], -1)

    return advance, (rand(n, n, 9) + 1,)


@case(96, 768)
def propagate_covariance(n: int) -> Call:
    return lambda f, p, q: f @ p @ f.T + q, tuple(randn(n, n).double() for _ in range(3))


@case(2000, 500_000, (0,), (0,))
def rotate_by_quaternions(n: int) -> Call:
    def rotate(q: Tensor, v: Tensor) -> Tensor:
        q = q / q.norm(dim=-1, keepdim=True)
        t = 2 * torch.linalg.cross(q[:, 1:], v)
        return v + q[:, :1] * t + torch.linalg.cross(q[:, 1:], t)

    return rotate, (randn(n, 4), randn(n, 3))


@case(256, 8192)
def render_rays(n: int) -> Call:
    def composite(density: Tensor, colours: Tensor, depths: Tensor) -> Tensor:
        gaps = F.pad(depths[:, 1:] - depths[:, :-1], (0, 1), value=1e10)
        alpha = 1 - torch.exp(-density.relu() * gaps)
        clear = torch.cumprod(F.pad(1 - alpha + 1e-10, (1, 0), value=1), 1)[:, :-1]
        return ((alpha * clear)[..., None] * colours.sigmoid()).sum(1)

    return composite, (randn(n, 64), randn(n, 64, 3), rand(n, 64).cumsum(1))


# Finance


@case(5000, 1_000_000, (0,), (0,), (0,))
def black_scholes(n: int) -> Call:
    def call_price(spot: Tensor, strike: Tensor, years: Tensor) -> Tensor:
        def normal(x: Tensor) -> Tensor:
            return 0.5 * (1 + torch.erf(x / math.sqrt(2)))

        d1 = (torch.log(spot / strike) + (0.02 + 0.3**2 / 2) * years) / (0.3 * years.sqrt())
        d2 = d1 - 0.3 * years.sqrt()
        return spot * normal(d1) - strike * torch.exp(-0.02 * years) * normal(d2)

    return call_price, (rand(n) * 50 + 75, rand(n) * 50 + 75, rand(n) + 0.1)


@case(200, 10_000)
def asian_option(n: int) -> Call:
    def price(noise: Tensor) -> Tensor:
        paths = 100 * torch.exp(torch.cumsum(1e-4 + 0.0126 * noise, 1))
        return (paths.mean(1) - 100).clamp(min=0).mean()

    return price, (randn(n, 252),)


@case(8, 500)
def bollinger_scores(n: int) -> Call:
    def scores(prices: Tensor) -> Tensor:
        windows = prices.unfold(1, 20, 1)
        return (prices[:, 19:] - windows.mean(-1)) / windows.std(-1)

    return scores, (randn(n, 2000).cumsum(1) / 10,)


@case(20, 1000)
def risk_measures(n: int) -> Call:
    def measures(prices: Tensor) -> Tensor:
        returns = prices[1:] / prices[:-1] - 1
        drawdown = (1 - prices / prices.cummax(0).values).amax(0)
        return torch.stack([returns.mean(0) / returns.std(0) * 252**0.5, drawdown])

    return measures, ((randn(1260, n) * 0.01).cumsum(0).exp(),)


@case(200, 20_000, (0,), (0,))
def bond_durations(n: int) -> Call:
    def duration(flows: Tensor, rates: Tensor) -> Tensor:
        times = torch.arange(1, 61) / 2
        values = flows / (1 + rates[:, None]) ** times
        return (values * times).sum(1) / values.sum(1)

    return duration, (rand(n, 60), rand(n) * 0.08)


# Preprocessing and statistics


@case(500, 100_000, (0,))
def standardize_columns(n: int) -> Call:
    def standardize(table: Tensor) -> Tensor:
        table = torch.where(table.isnan(), table.nanmean(0), table)
        return ((table - table.mean(0)) / (table.std(0) + 1e-6)).clamp(-3, 3)

    return standardize, (randn(n, 30).masked_fill(rand(n, 30) < 0.05, math.nan),)


@case(1, 16)
def normalize_batch(n: int) -> Call:
    mean, std = rand(1, 3, 1, 1), rand(1, 3, 1, 1) + 0.5

    def normalize(photos: Tensor) -> Tensor:
        crops = photos[:, 16:240, 16:240].flip(2).permute(0, 3, 1, 2)
        return ((crops.float() / 255 - mean) / std).contiguous()

    return normalize, (bytes_of(n, 256, 256, 3),)


@case(100, 1200)
def haversine(n: int) -> Call:
    def distances(a: Tensor, b: Tensor) -> Tensor:
        a, b = torch.deg2rad(a)[:, None], torch.deg2rad(b)[None]
        half = torch.sin((a - b) / 2) ** 2
        h = half[..., 0] + a[..., 0].cos() * b[..., 0].cos() * half[..., 1]
        return 2 * 6371 * torch.asin(h.sqrt())

    return distances, (rand(n, 2) * 60, rand(n, 2) * 60)


@case(1000, 100_000)
def k_means_step(n: int) -> Call:
    def update(points: Tensor, centres: Tensor) -> Tensor:
        nearest = ((points[:, None] - centres) ** 2).sum(-1).argmin(1)
        counts = torch.zeros(16).index_add(0, nearest, torch.ones(n)).clamp(min=1)
        return torch.zeros_like(centres).index_add(0, nearest, points) / counts[:, None]

    centres = randn(16, 8) * 4
    return update, (centres[randint(16, (n,))] + randn(n, 8) / 2, centres)


@case(64, 768)
def sinkhorn(n: int) -> Call:
    def transport(cost: Tensor) -> Tensor:
        scores = -cost / 0.1
        for _ in range(5):
            scores = scores - scores.logsumexp(1, keepdim=True)
            scores = scores - scores.logsumexp(0, keepdim=True)
        return scores.exp()

    return transport, (rand(n, n),)


@case(1000, 65_536, (0,))
def fourier_features(n: int) -> Call:
    def encode(points: Tensor) -> Tensor:
        angles = (points[..., None] * 2.0 ** torch.arange(8)).flatten(1)
        return torch.cat([points, angles.sin(), angles.cos()], 1)

    return encode, (rand(n, 3),)


@case(500, 50_000)
def mixture_likelihood(n: int) -> Call:
    def log_likelihood(x: Tensor, means: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
        z = (x[:, None] - means) / scales
        each = (-0.5 * z**2 - scales.log() - 0.5 * math.log(2 * math.pi)).sum(-1)
        return torch.logsumexp(each + weights.log_softmax(0), 1)

    return log_likelihood, (randn(n, 5), randn(12, 5), rand(12, 5) + 0.5, randn(12))


# Mixed fields


@case(128, 1024)
def demosaic(n: int) -> Call:
    def develop(raw: Tensor) -> Tensor:
        red, blue = raw[0::2, 0::2], raw[1::2, 1::2]
        green = (raw[0::2, 1::2] + raw[1::2, 0::2]) / 2
        image = torch.stack([red * 1.9, green, blue * 1.6], -1)
        return image.clamp(1e-4, 1) ** (1 / 2.2)

    return develop, (rand(2 * n, 2 * n),)


@case(64, 384)
def bilateral_filter(n: int) -> Call:
    near = torch.outer(gaussian(5, 1.5), gaussian(5, 1.5)).view(1, 25, 1)

    def smooth(image: Tensor) -> Tensor:
        patches = F.unfold(image, 5, padding=2)
        weights = near * torch.exp(-((patches - image.flatten(2)) ** 2) / 0.02)
        return ((weights * patches).sum(1) / weights.sum(1)).view_as(image)

    return smooth, (rand(1, 1, n, n),)


@case(8, 128, (0,))
def keypoints_from_heatmaps(n: int) -> Call:
    def locate(heatmaps: Tensor) -> Tensor:
        chances = heatmaps.flatten(2).softmax(-1).view_as(heatmaps)
        x = (chances.sum(2) * torch.arange(48)).sum(-1)
        y = (chances.sum(3) * torch.arange(64)).sum(-1)
        return torch.stack([x, y], -1)

    return locate, (randn(n, 17, 64, 48),)


@case(16, 512)
def pitch_by_autocorrelation(n: int) -> Call:
    def correlate(frames: Tensor) -> Tensor:
        centred = frames - frames.mean(-1, keepdim=True)
        lags = torch.fft.irfft(torch.fft.rfft(centred, 2048).abs() ** 2)[:, :400]
        return lags / lags[:, :1]

    return correlate, (randn(n, 1024),)


@case(1_000, 100_000)
def spring_forces(n: int) -> Call:
    def pull(points: Tensor, first: Tensor, second: Tensor, rest: Tensor) -> Tensor:
        along = points[second] - points[first]
        length = along.norm(dim=-1, keepdim=True) + 1e-6
        force = along / length * (length - rest[:, None])
        return torch.zeros_like(points).index_add(0, first, force).index_add(0, second, -force)

    return pull, (randn(n, 3), randint(n, (4 * n,)), randint(n, (4 * n,)), rand(4 * n))


@case(64, 2048, (0,), (0,))
def knowledge_graph_scores(n: int) -> Call:
    entities, relations = randn(20_000, 64), randn(100, 64)

    def score(triples: Tensor, candidates: Tensor) -> Tensor:
        expected = entities[triples[:, 0]] + relations[triples[:, 1]]
        return -(expected[:, None] - entities[candidates]).abs().sum(-1)

    return score, (randint(100, (n, 2)), randint(20_000, (n, 50)))


@case(24, 112)
def reaction_diffusion(n: int) -> Call:
    def laplacian(x: Tensor) -> Tensor:
        return sum(x.roll(step, axis) for step in (1, -1) for axis in range(3)) - 6 * x

    def step(u: Tensor, v: Tensor) -> Tensor:
        reaction = u * v * v
        du = 0.16 * laplacian(u) - reaction + 0.035 * (1 - u)
        dv = 0.08 * laplacian(v) + reaction - 0.1 * v
        return torch.stack([u + du, v + dv])

    return step, (rand(n, n, n), rand(n, n, n))


@case(32, 2048)
def binomial_tree(n: int) -> Call:
    def price(spots: Tensor, strikes: Tensor) -> Tensor:
        moves = 1.03 ** torch.arange(-24, 25, 2)
        prices = spots[:, None] * moves
        values = (strikes[:, None] - prices).clamp(min=0)
        for _ in range(24):
            prices = prices[:, 1:] / 1.03
            held = 0.999 * (0.51 * values[:, 1:] + 0.49 * values[:, :-1])
            values = torch.maximum(held, strikes[:, None] - prices)
        return values[:, 0]

    return price, (rand(n) * 40 + 80, rand(n) * 40 + 80)


@case(256, 32_768, (0,))
def piecewise_encoding(n: int) -> Call:
    edges = randn(24, 17).sort(-1).values

    def encode(rows: Tensor) -> Tensor:
        filled = torch.where(rows.isnan(), 0, rows)
        shares = (filled[..., None] - edges[:, :-1]) / (edges[:, 1:] - edges[:, :-1])
        return shares.clamp(0, 1).flatten(1)

    return encode, (randn(n, 24),)


@case(256, 16_384)
def skin_mesh(n: int) -> Call:
    def pose(vertices: Tensor, bones: Tensor, weights: Tensor, transforms: Tensor) -> Tensor:
        blended = (transforms[bones] * weights[..., None, None]).sum(1)
        return (blended @ F.pad(vertices, (0, 1), value=1)[..., None])[:, :3, 0]

    return pose, (randn(n, 3), randint(52, (n, 4)), rand(n, 4), randn(52, 4, 4))
