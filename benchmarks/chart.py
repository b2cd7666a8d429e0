"""Draw each contender's speed over FSDP2, from the JSON of speed.py.

    python benchmarks/chart.py runs/speed.json --out docs/speed.svg

With several files, a workload is taken from the last one that has it.
"""

import argparse
import json
import math
from html import escape
from pathlib import Path

NAMES = {
    "shardwise": "shardwise",
    "shardwise-c10d": "shardwise, c10d",
    "fsdp2": "FSDP2",
    "fsdp1": "FSDP1",
    "zero3": "DeepSpeed ZeRO-3",
    "ddp": "DDP (not sharded)",
    "floor": "no communication",
}
COLOURS = {"shardwise": "#0b62c4", "shardwise-c10d": "#6aa9e9", "floor": "#dfe3e8"}
GREY, INK = "#9aa3ad", "#1f2328"
WIDTH, LEFT, RIGHT, ROW = 720, 150, 60, 18


def text(x, y, words, more=""):
    return f'<text x="{x:.1f}" y="{y}" {more}>{escape(words)}</text>'


def line(x1, y1, x2, y2, more=""):
    return f'<line x1="{x1:.1f}" y1="{y1}" x2="{x2:.1f}" y2="{y2}" stroke="{INK}" {more}/>'


def draw(workloads, caption):
    speeds = {
        f"{key}: {workload['about']}": {name: one["speed_over_fsdp2"] for name, one in workload["contenders"].items()}
        for key, workload in workloads.items()
    }
    most = math.ceil(max(speed["high"] for group in speeds.values() for speed in group.values()))
    x = lambda speed: LEFT + (WIDTH - LEFT - RIGHT) * speed / most
    parts, y = [text(12, 24, "Speed over FSDP2 (longer is faster)", 'font-size="15" font-weight="bold"')], 32
    for title, group in speeds.items():
        parts.append(text(12, y + 22, title, 'font-weight="bold"'))
        top = y = y + 30
        for name, speed in group.items():
            bar = f'x="{LEFT}" y="{y + 2}" width="{x(speed["median"]) - LEFT:.1f}" height="{ROW - 4}"'
            parts += [
                text(LEFT - 8, y + 13, NAMES[name], 'text-anchor="end"'),
                f'<rect {bar} fill="{COLOURS.get(name, GREY)}"/>',
                line(x(speed["low"]), y + ROW / 2, x(speed["high"]), y + ROW / 2),
                text(x(speed["high"]) + 6, y + 13, f"{speed['median']:.2f}"),
            ]
            y += ROW
        parts.append(line(x(1), top, x(1), y, 'stroke-dasharray="2 3" opacity="0.5"'))
    parts.append(text(12, y + 24, caption, 'font-size="11" opacity="0.7"'))
    frame = f'viewBox="0 0 {WIDTH} {y + 36}" width="{WIDTH}" font-family="sans-serif" font-size="12" fill="{INK}"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *parts, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    runs = [json.loads(path.read_text()) for path in args.results]
    workloads = {key: one for run in runs for key, one in run["workloads"].items() if "fsdp2" in one["contenders"]}
    if not workloads:
        parser.error("no workload was run with fsdp2, which every bar is measured against.")
    last = runs[-1]
    caption = f"{last['ranks']} ranks on {last['hardware']}, torch {last['torch']}. Bars are medians, lines the range."
    args.out.write_text(draw(workloads, caption))


if __name__ == "__main__":
    main()
