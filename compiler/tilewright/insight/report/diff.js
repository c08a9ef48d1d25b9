// A diff of lines, by their longest common subsequence.

const MOST_CELLS = 30e6, CONTEXT_LINES = 3;

// Returns [kind, line] pairs. Lines count as equal if only their SSA value numbers differ.
function diffLines(before, after) {
  const numbers = new Map();
  const number = (line) => {
    const key = line.replace(/%[\w$.-]+/g, (name) => name.replace(/^%\d+$|(?<=[a-z])_\d+$/, ""));
    if (!numbers.has(key)) numbers.set(key, numbers.size);
    return numbers.get(key);
  };
  const a = before.map(number), b = after.map(number), width = b.length + 1;
  const isSmall = (a.length + 1) * width <= MOST_CELLS;
  const common = new Uint16Array(isSmall ? (a.length + 1) * width : 0);
  for (let i = isSmall ? a.length - 1 : -1; i >= 0; i--) {
    for (let j = b.length - 1, at = i * width + j; j >= 0; j--, at--) {
      common[at] = a[i] === b[j] ? common[at + width + 1] + 1 : Math.max(common[at + width], common[at + 1]);
    }
  }
  const lines = [];
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    const drops = isSmall ? common[(i + 1) * width + j] >= common[i * width + j + 1] : a.length - i >= b.length - j;
    if (i < a.length && a[i] === b[j]) lines.push(["same", after[(i++, j++)]]);
    else if (j === b.length || (i < a.length && drops)) lines.push(["removed", before[i++]]);
    else lines.push(["added", after[j++]]);
  }
  return lines;
}

function withoutDistantContext(lines) {
  const isNearChange = (at) =>
    lines.slice(Math.max(0, at - CONTEXT_LINES), at + CONTEXT_LINES + 1).some(([kind]) => kind !== "same");
  const kept = [];
  lines.forEach((line, at) => {
    if (isNearChange(at)) kept.push(line);
    else if (kept.at(-1)?.[0] !== "remark") kept.push(["remark", "…"]);
  });
  return kept;
}
