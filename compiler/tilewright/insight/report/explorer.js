// The explorer shows the source on the left, and the chosen line's IR and assembly on the right.

const ASSEMBLY = "assembly", NO_FILE = "submodules without source";
const SIGNS = { added: "+ ", removed: "- ", same: "  " };

class Explorer {
  constructor(data) {
    this.data = data;
    this.files = { ...data.files };
    // A built-in submodule that no line of the user's source calls is listed as an extra line.
    const bare = data.places.filter((place) => !place.file);
    if (bare.length) this.files[NO_FILE] = bare.map((place) => place.module);
    bare.forEach((place, at) => Object.assign(place, { file: NO_FILE, line: at + 1 }));
    this.stages = [...new Set(data.passes.map(([stage]) => stage)), ASSEMBLY];
    this.stage = "tiling";
    this.pass = null;
    const files = Object.keys(this.files);
    byId("file").append(...files.map((file) => element("option", { title: file }, shortened(file))));
    byId("file").onchange = (event) =>
      this.choose(data.places.find((place) => place.file === files[event.target.selectedIndex]));
    byId("module").onchange = (event) => this.choose(this.siblings()[event.target.selectedIndex]);
  }

  placeOf(number) {
    const { source, module, name } = this.data.dispatches[number], places = this.data.places;
    const isAtSource = (place) => source === (place.file === NO_FILE ? null : `${place.file}:${place.line}`);
    return places.find((place) => isAtSource(place) && place.module === module)
      ?? places.find((place) => place.kernels.includes(name));
  }

  siblings() {
    return this.data.places.filter((each) => each.file === this.place.file && each.line === this.place.line);
  }

  choose(place) {
    if (!place) return;
    const isNewFile = place.file !== this.place?.file;
    this.place = place;
    if (isNewFile) this.drawSource();
    byId("file").selectedIndex = Object.keys(this.files).indexOf(place.file);
    byId("source").querySelector(".chosen")?.classList.remove("chosen");
    const pane = byId("source"), row = pane.children[place.line - 1], top = row.offsetTop - pane.scrollTop;
    row.classList.add("chosen");
    if (isNewFile || top < 0 || top > pane.clientHeight - row.offsetHeight) {
      pane.scrollTop = row.offsetTop - pane.clientHeight / 3;
    }
    setChildren(byId("module"), this.siblings().map((each) => element("option", {}, each.module || this.data.name)));
    byId("module").selectedIndex = this.siblings().indexOf(place);
    this.show(this.stage, this.pass);
  }

  drawSource() {
    const file = this.place.file, marked = new Map(), shares = new Map();
    for (const place of this.data.places.filter((each) => each.file === file).reverse()) marked.set(place.line, place);
    for (const timed of this.data.profile?.dispatches ?? []) {
      const place = this.placeOf(timed.number);
      if (place?.file === file) shares.set(place.line, (shares.get(place.line) ?? 0) + timed.share);
    }
    const text = this.files[file], length = Math.max(text.length, ...marked.keys());
    setChildren(byId("source"), Array.from({ length }, (_, at) => {
      const line = at + 1, share = shares.has(line) ? percent(shares.get(line)) : "";
      const inSameModule = () => this.data.places.find((each) =>
        each.file === file && each.line === line && each.module === this.place.module);
      const settings = marked.has(line) ? { class: "marked", onclick: () => this.choose(inSameModule() ?? marked.get(line)) } : {};
      const code = text[at]?.trimEnd() ?? (marked.has(line) ? "(the file cannot be read)" : "");
      return element("div", settings, element("i", {}, String(line)), element("b", {}, share), code);
    }));
  }

  // Returns the chosen source line's IR after a pass.
  linesAfter(pass) {
    const texts = this.place.views.findLast(([changedBy]) => changedBy <= pass)?.[1] ?? [];
    return texts.length ? texts.map((each) => this.data.texts[each]).join("\n\n").split("\n") : [];
  }

  // Shows what a pass changed in the line's IR or, with no pass, that IR after the stage.
  show(stage, pass) {
    Object.assign(this, { stage, pass });
    const passes = this.data.passes.flatMap(([own], number) => (own === stage ? [number] : []));
    const changes = (number) => this.place.views.some(([changedBy]) => changedBy === number);
    const button = (text, isChosen, isChanged, ...target) =>
      element("button", { class: isChosen ? "chosen" : isChanged ? "" : "unchanged", onclick: () => this.show(...target) }, text);
    setChildren(byId("stages"), this.stages.map((each) => button(each, each === stage, true, each, null)));
    setChildren(byId("passes"), stage === ASSEMBLY ? [] : [
      button("whole", pass === null, true, stage, null),
      element("small", {}, "or the diff of"),
      ...passes.map((number) => button(this.data.passes[number][1], number === pass, changes(number), stage, number)),
    ]);
    const lines = stage === ASSEMBLY ? this.assembly() : pass === null ? this.whole(passes.at(-1)) : this.diff(pass);
    setChildren(byId("code"), lines.map(([kind, line]) =>
      element("div", { class: kind }, SIGNS[kind] ?? "", ["remark", "title"].includes(kind) ? line : highlighted(line))));
    byId("code").scrollTop = 0;
  }

  whole(pass) {
    const lines = this.linesAfter(pass).map((line) => ["", line]);
    return lines.length ? lines : [["remark", "No operation has this line by now: it was folded into another, or into a weight."]];
  }

  diff(pass) {
    const lines = diffLines(this.linesAfter(pass - 1), this.linesAfter(pass));
    const isChanged = lines.some(([kind]) => kind !== "same");
    return isChanged ? withoutDistantContext(lines) : [["remark", "This pass leaves the line's operations as they are."]];
  }

  assembly() {
    const lines = this.place.kernels.flatMap((name) => {
      const info = this.data.dispatches.find((each) => each.name === name);
      const facts = info ? [info.reason, ...info.layouts, ...info.schedule].filter(Boolean) : [];
      const code = (this.data.assembly[name] ?? "").split("\n").filter((line) => line !== `${name}:`);
      return [["title", name], ...facts.map((fact) => ["remark", fact]), ...code.map((line) => ["", line])];
    });
    return lines.length ? lines : [["remark", "This line has no kernel: it was folded into another line's, or into a weight."]];
  }
}

// The last two parts of a path tell most files apart, and the tooltip has the rest.
const shortened = (path) => path.split("/").slice(-2).join("/");

function highlighted(line) {
  const [, before, name, rest] = line.match(/^(\s*(?:%.*? = )?)([a-z][\w.]*)(.*)$/) ?? [];
  return name ? [before, element("span", { class: "operation" }, name), rest] : line;
}
