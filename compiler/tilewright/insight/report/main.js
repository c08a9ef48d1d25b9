// Unpacks the data, and fills the page.

async function unpack(text) {
  const packed = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

function drawSummary(data) {
  const { profile } = data, tiles = [];
  const memory = (scope) => {
    const sizes = data.scopes.filter((each) => each.scope === scope).map((each) => each.bytes);
    return bytes(sizes.includes(null) ? null : sizes.reduce((a, b) => a + b, 0));
  };
  if (profile) {
    const total = (field) => profile.dispatches.reduce((sum, each) => sum + (each[field] ?? 0), 0);
    tiles.push([duration(profile.seconds), "for a call"]);
    tiles.push([figure(total("operations") / profile.seconds / 1e9), "GFLOP/s"]);
    tiles.push([figure(total("bytes") / profile.seconds / 1e9), "GB/s"]);
    tiles.push([percent(total("least_seconds") / profile.seconds), "of the roofline"]);
  }
  tiles.push([String(data.dispatches.length), "dispatches"], [memory("weights"), "weights"], [memory("transient"), "transient"]);
  const sizes = Object.entries(data.sizes).map(([name, size]) => `, ${name} = ${size}`).join("");
  byId("signature").textContent = `${data.signature} on ${data.target}${sizes}`;
  setChildren(byId("summary"), tiles.map(([value, title]) => element("div", {}, element("b", {}, value), title)));
}

function drawKernels(profile, choose) {
  const link = (timed) => element("a", { onclick: () => choose(timed.number) }, timed.name);
  const rate = (amount, timed) => (amount === null || !timed.seconds ? "-" : figure(amount / timed.seconds / 1e9));
  const titles = ["kernel", "source", ">launches", ">time", ">share", ">GFLOP/s", ">GB/s", ">of roof", "bound", ">to gain"];
  byId("kernels").append(table(titles, profile.kernels.map((each) => [
    link(each), each.source ? fileName(each.source) : each.module, String(each.launches), duration(each.seconds),
    percent(each.share), rate(each.operations, each), rate(each.bytes, each),
    percent(each.roofline_share), each.bound, duration(each.seconds_to_gain),
  ])));
  const [worst] = profile.kernels;
  if (worst) {
    const launches = worst.launches > 1 ? ` over ${worst.launches} launches` : "";
    const facts = `, at ${percent(worst.roofline_share)} of its roof. Reaching that would save ${duration(worst.seconds_to_gain)}${launches}.`;
    byId("verdict").append("Most to gain: ", link(worst), facts);
  }
}

function drawLayers(layers) {
  byId("layers").hidden = layers.length === 0;
  byId("layers").append(table(["module", "source", "type", ">error"], layers.map((each) => [
    each.module, each.source ? fileName(each.source) : "", each.type, each.error === null ? "-" : `${figure(100 * each.error)}%`,
  ])));
}

function drawPage(data) {
  const explorer = new Explorer(data), { profile } = data;
  const choose = (number) => {
    explorer.choose(explorer.placeOf(number));
    for (const mark of document.querySelectorAll(".dispatch")) {
      mark.classList.toggle("chosen", Number(mark.dataset.dispatch) === number);
    }
    byId("explorer").scrollIntoView({ block: "nearest" });
  };
  drawSummary(data);
  drawLayers(data.layers);
  const used = data.scopes.filter((each) => each.bytes !== 0);
  byId("scopes").append(table(["device", "scope", ">size"], used.map((each) => [each.device, each.scope, bytes(each.bytes)])));
  byId("largest").append(table(["scope", ">size", "buffer"], data.largest.map((each) => [each.scope, bytes(each.bytes), each.name])));
  if (profile) {
    const drawCharts = () => {
      drawTimeline(profile, choose);
      drawRooflines(profile, choose);
      drawMemory(profile);
    };
    drawKernels(profile, choose);
    drawCharts();
    window.addEventListener("resize", drawCharts);
  } else {
    document.body.classList.add("untimed");
    byId("verdict").textContent = `There are no times: ${data.whyNoProfile}.`;
  }
  const worst = profile?.kernels[0];
  explorer.choose((worst && explorer.placeOf(worst.number)) ?? data.places[0]);
}

const drawn = unpack(byId("data").textContent).then(drawPage);
