"use strict";
// Draws the timeline and the memory. Times are microseconds. Names only ever go to fillText and textContent.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const LEFT = 76, TOP = 22, BAR = 22, THIN = 6, ROW = 50, MEMORY_HEIGHT = 110;
const COLOURS = ["forward", "backward", "recompute", "optimizer", "other", "gather", "reduce", "waiting"];

// A lane is a row of bars. A transfer is in flight from its launch until its result has been taken.
const lanes = data.ranks.flatMap(({ rank, stretches }, row) => {
  const own = [], flights = { gather: [], reduce: [] }, launched = new Map();
  for (const [kind, unit, start, end] of stretches) {
    const awaited = kind.startsWith("wait for ") && kind.slice("wait for ".length), last = own.at(-1);
    if (last?.kind === kind && last.unit === unit) last.end = end;
    else own.push({ kind, unit, start, end, colour: awaited ? "waiting" : kind });
    if (kind in flights) launched.set(kind + unit, start);
    if (launched.has(awaited + unit)) {
      const since = launched.get(awaited + unit);
      flights[awaited].push({ kind: `${awaited} in flight`, unit, start: since, end, colour: awaited });
      launched.delete(awaited + unit);
    }
  }
  const y = TOP + row * ROW;
  return [
    { rank, y, height: BAR, bars: own },
    { rank, y: y + BAR + 2, height: THIN, bars: flights.gather },
    { rank, y: y + BAR + THIN + 4, height: THIN, bars: flights.reduce },
  ];
});

// Of a long run, each rank has kept only the end.
const first = Math.max(...data.ranks.map((rank) => rank.stretches[0][2]));
const last = Math.max(first + 1, ...data.ranks.map((rank) => rank.stretches.at(-1)[3]));
let [from, to] = [first, last];

const plotWidth = () => byId("timeline").clientWidth - LEFT;
const xOf = (time, width) => LEFT + ((time - from) / (to - from)) * width;
const timeAt = (x) => from + ((x - LEFT) / plotWidth()) * (to - from);
const milliseconds = (time) => `${(time / 1000).toLocaleString("en", { maximumFractionDigits: 3 })} ms`;

function prepare(id, height) {
  const canvas = byId(id), style = getComputedStyle(document.body);
  canvas.style.height = `${height}px`;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${style.fontFamily}`;
  pen.textBaseline = "middle";
  const names = [...COLOURS, "ink", "faint", "line"];
  return [pen, Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)])), plotWidth()];
}

function ticks(low, high, about) {
  const rough = (high - low) / about, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough), found = [];
  for (let count = Math.ceil(low / step); count * step <= high; count++) found.push(count * step);
  return found;
}

function drawTimeline() {
  const height = TOP + data.ranks.length * ROW - 8, [pen, colours, width] = prepare("timeline", height);
  for (const time of ticks(from, to, width / 110)) {
    const x = xOf(time, width);
    pen.fillStyle = colours.line;
    pen.fillRect(x, 2, 1, height);
    pen.fillStyle = colours.faint;
    if (x < LEFT + width - 60) pen.fillText(milliseconds(time), x + 5, 9);
  }
  for (const lane of lanes) {
    for (const bar of lane.bars) {
      if (bar.end < from || bar.start > to) continue;
      const x = xOf(Math.max(bar.start, from), width), length = xOf(Math.min(bar.end, to), width) - x;
      pen.fillStyle = colours[bar.colour];
      pen.fillRect(x, lane.y, length > 4 ? length - 1 : length, lane.height);
      if (length < 14 || bar.colour === "gather" || bar.colour === "reduce") continue;
      const name = data.units[bar.unit], parts = (name ?? bar.kind).split(".");
      const labels = bar.colour === "waiting" ? [bar.kind, "wait"] : parts.map((_, at) => parts.slice(at).join("."));
      const label = labels.find((text) => pen.measureText(text).width < length - 8);
      pen.fillStyle = { other: colours.faint, recompute: "#10233f" }[bar.colour] ?? "#fff";
      if (label) pen.fillText(label, x + 4, lane.y + BAR / 2 + 1);
    }
  }
  data.ranks.forEach(({ rank }, row) => {
    const y = TOP + row * ROW + BAR / 2;
    pen.fillStyle = colours.ink;
    pen.fillText(`rank ${rank}`, 0, y + 1);
    pen.fillStyle = colours.waiting;
    if (rank === data.slowest) pen.fillText("slowest", 0, y + 16);
  });
}

function drawMemory() {
  const [pen, colours, width] = prepare("memory", MEMORY_HEIGHT);
  const series = data.ranks.map(({ stretches }) => stretches.filter(([, , start, end]) => end >= from && start <= to));
  let low = Infinity, high = 0;
  for (const [, , , , used] of series.flat()) [low, high] = [Math.min(low, used), Math.max(high, used)];
  if (!high) return;
  const [unit, scale] = high > 2 ** 22 ? ["GiB", 2 ** 20] : ["MiB", 2 ** 10];
  const margin = Math.max((high - low) / 8, 1024);
  [low, high] = [Math.max(low - margin, 0) / scale, (high + margin) / scale];
  const yOf = (size) => MEMORY_HEIGHT - 7 - ((size - low) / (high - low)) * (MEMORY_HEIGHT - 14);
  for (const size of ticks(low, high, 4)) {
    pen.fillStyle = colours.line;
    pen.fillRect(LEFT, Math.round(yOf(size)), width, 1);
    pen.fillStyle = colours.faint;
    pen.fillText(`${size.toLocaleString("en")} ${unit}`, 0, yOf(size));
  }
  pen.beginPath();
  pen.rect(LEFT, 0, width, MEMORY_HEIGHT);
  pen.clip();
  pen.lineWidth = 1.5;
  series.forEach((stretches, row) => {
    pen.strokeStyle = data.ranks[row].rank === data.slowest ? colours.waiting : colours.forward;
    pen.beginPath();
    if (stretches.length) pen.moveTo(LEFT, yOf(stretches[0][4] / scale));
    for (const [, , , end, used] of stretches) pen.lineTo(xOf(end, width), yOf(used / scale));
    pen.stroke();
  });
}

function show(start, end) {
  const length = Math.min(Math.max(end - start, 10), last - first);
  from = Math.min(Math.max(start, first), last - length);
  to = from + length;
  drawTimeline();
  drawMemory();
}

function zoom(event, factor) {
  const at = timeAt(event.offsetX);
  show(at - (at - from) * factor, at + (to - at) * factor);
}

function explain(event) {
  const time = timeAt(event.offsetX), tip = byId("tip");
  const lane = event.offsetX >= LEFT && lanes.find(({ y, height }) => event.offsetY >= y && event.offsetY <= y + height);
  const bar = lane && lane.bars.find(({ start, end }) => start <= time && time <= end);
  tip.hidden = !bar;
  if (!bar) return;
  const what = [bar.kind, data.units[bar.unit]].filter(Boolean).join(": ");
  tip.textContent = `${what}\n${milliseconds(bar.end - bar.start)} on rank ${lane.rank}`;
  tip.style.left = `${Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${event.clientY + 16}px`;
}

const timeline = byId("timeline");
timeline.addEventListener("pointerdown", (event) => timeline.setPointerCapture(event.pointerId));
timeline.addEventListener("pointerleave", () => (byId("tip").hidden = true));
timeline.addEventListener("dblclick", (event) => zoom(event, event.shiftKey ? 3 : 1 / 3));
timeline.addEventListener("pointermove", (event) => {
  const shift = (event.movementX / plotWidth()) * (to - from);
  if (event.buttons) show(from - shift, to - shift);
  explain(event);
});
timeline.addEventListener("wheel", (event) => {
  if (!event.ctrlKey && !event.metaKey) return;
  event.preventDefault();
  zoom(event, Math.exp(Math.max(-50, Math.min(50, event.deltaY)) / 150));
});
addEventListener("resize", () => show(from, to));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show(from, to));

for (const name of COLOURS.toReversed()) {
  const entry = document.createElement("span"), swatch = document.createElement("i");
  swatch.style.background = `var(--${name})`;
  entry.append(swatch, name);
  byId("legend").prepend(entry);
}

// It opens on the last step, since the first ones still learn what to prefetch.
const ranges = [[first ? "the end of the run" : "all steps", first, last]], range = byId("range");
const ends = data.ranks[0].stepEnds;
ends.forEach((end, index) => {
  const start = ends[index - 1] ?? 0, margin = (end - start) / 100;
  if (start >= first) ranges.push([`step ${data.steps - ends.length + index + 1}`, start - margin, end + margin]);
});
range.append(...ranges.map(([name]) => new Option(name)));
range.addEventListener("change", () => show(...ranges[range.selectedIndex].slice(1)));
range.selectedIndex = ranges.length - 1;
range.dispatchEvent(new Event("change"));
