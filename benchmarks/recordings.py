"""Speech from espeak-ng, alone or scattered over minutes of noise, and the errors in its text."""

import re
import subprocess
from collections.abc import Sequence
from functools import cache
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import numpy as np

from tilewright_runtime.tasks.speech.sound import Sound

RATE = 16000
SENTENCES = (
    "The night train was late again, so we had breakfast at the station.",
    "She painted the kitchen yellow while her brother was away.",
    "If it rains tomorrow, the game will be played next week.",
    "The library closes early during the summer.",
    "I cannot remember where I put the letter from the bank.",
    "They planted a row of apple trees behind the school.",
    "Please speak more slowly, because the line is very bad.",
    "The museum has a new room full of old maps.",
    "We need more time to finish the second part of the work.",
    "A small dog followed us all the way home.",
    "The water in the lake is too cold for swimming.",
    "He asked whether anyone had seen his glasses.",
    "Most people in the town work at the paper factory.",
    "You can leave your bags here until the evening.",
    "The teacher read a story about a king and his daughter.",
    "There is a long queue in front of the post office.",
)
_SECONDS = 180
# The noise's root mean square. That of the speech is about 0.08.
_QUIETEST, _LOUDEST = 0.002, 0.025


class Recording(NamedTuple):
    samples: np.ndarray
    text: str
    times: list[tuple[float, float]]
    """The second at which each sentence starts, and that at which it ends."""


@cache
def spoken(text: str, voice: str = "en-us", speed: int = 150) -> np.ndarray:
    with NamedTemporaryFile(suffix=".wav") as file:
        command = ["espeak-ng", "-v", voice, "-s", str(speed), "-w", file.name, text]
        subprocess.run(command, check=True)
        return np.concatenate(list(Sound(file.name, RATE).blocks()))


def pink_noise(seconds: float, level: float, seed: int = 0) -> np.ndarray:
    spectrum = np.fft.rfft(np.random.default_rng(seed).standard_normal(int(seconds * RATE)))
    noise = np.fft.irfft(spectrum / np.sqrt(np.arange(1, len(spectrum) + 1)))
    return (noise * level / noise.std()).astype(np.float32)


def noisy(seed: int, level: float | None = None) -> Recording:
    """Returns three minutes of pink noise with four to eight sentences at random times."""
    random = np.random.default_rng(seed)
    drawn = np.exp(random.uniform(np.log(_QUIETEST), np.log(_LOUDEST)))
    samples = pink_noise(_SECONDS, level or drawn, seed)
    texts = random.permutation(SENTENCES)[: random.integers(4, 9)].tolist()
    sounds = [spoken(each, ("en-us", "en")[seed % 2]) for each in texts]
    pauses = random.dirichlet(np.ones(len(texts) + 1)) * (len(samples) - sum(map(len, sounds)))
    end, times = 0, []
    for pause, sound in zip(pauses, sounds, strict=False):
        start = end + int(pause)
        samples[start : (end := start + len(sound))] += sound
        times.append((start / RATE, end / RATE))
    return Recording(samples, " ".join(texts), times)


def continuous(minutes: float) -> Recording:
    """Returns about so many minutes of sentences in faint noise, with no pause worth skipping."""
    random = np.random.default_rng(0)
    samples = pink_noise(60 * minutes, _QUIETEST)
    start, texts, times = 0, list[str](), list[tuple[float, float]]()
    while True:
        # A sentence that came twice in one window would look like a decoder's repetition.
        text = str(random.choice([each for each in SENTENCES if each not in texts[-10:]]))
        if (end := start + len(sound := spoken(text))) > len(samples):
            return Recording(samples, " ".join(texts), times)
        samples[start:end] += sound
        texts.append(text)
        times.append((start / RATE, end / RATE))
        start = end + int(random.uniform(0.1, 0.5) * RATE)


def word_error_rate(texts: Sequence[str], said: Sequence[str]) -> float:
    """Returns the words that must be changed, added or dropped, as a share of those said."""
    found, wanted = ([re.findall(r"[\w']+", x.lower()) for x in each] for each in (texts, said))
    return sum(map(_edit_distance, found, wanted)) / sum(map(len, wanted))


def _edit_distance(one: Sequence[str], other: Sequence[str]) -> int:
    row = list(range(len(other) + 1))
    for count, word in enumerate(one, 1):
        above, row = row, [count]
        for at, each in enumerate(other):
            row.append(min(above[at + 1] + 1, row[at] + 1, above[at] + (word != each)))
    return row[-1]
