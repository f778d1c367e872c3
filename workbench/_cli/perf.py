"""Measure a model on any KServe v2 server, with perf_analyzer's flags."""

import argparse
import csv
import io
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from workbench._base.errors import RequestError, WorkbenchError
from workbench._base.files import as_output_path, as_path, write_file
from workbench._cli.values import shape

if TYPE_CHECKING:
    from workbench._lab.load.jobs import Benchmark
    from workbench._lab.run import Run

_INTERRUPTED = 130
_MAX_LEVELS = 1024
_PROGRESS_SECONDS = 5
_CSV_COLUMNS = (
    "Inferences/Second",
    "Client Send",
    "Network+Server Send/Recv",
    "Server Queue",
    "Server Compute Input",
    "Server Compute Infer",
    "Server Compute Output",
    "Client Recv",
    "p50 latency",
    "p90 latency",
    "p95 latency",
    "p99 latency",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="model", required=True, help="the model's name")
    add("-x", dest="model_version", metavar="VERSION", help="its version (default: the newest)")
    add("-u", dest="url", help="the server (default: localhost:8000, or localhost:8001 for gRPC)")
    add("-i", dest="protocol", type=str.lower, choices=("http", "grpc"), help="(default: http)")
    add("-b", dest="batch_size", type=int, default=1, help="rows in each request (default: 1)")
    add(
        "-p",
        "--measurement-interval",
        type=_milliseconds,
        metavar="MS",
        help="milliseconds to measure each level, after a warm-up (default: until the figures "
        "settle, for about 30 s at most)",
    )
    traffic = parser.add_mutually_exclusive_group()
    traffic.add_argument(
        "--concurrency-range",
        type=_levels,
        default=[1],
        metavar="START:END:STEP",
        help="clients that each send again once answered (default: 1)",
    )
    traffic.add_argument(
        "--request-rate-range",
        type=_levels,
        metavar="START:END:STEP",
        help="requests a second, sent whether answered or not",
    )
    add(
        "--request-distribution",
        type=str.lower,
        choices=("constant", "poisson", "bursty"),
        help="how those requests are spread in time (default: constant)",
    )
    add(
        "--shape",
        type=shape,
        action="append",
        metavar="NAME:D1,D2",
        help="the shape of an input of variable size, without the batch axis; may be repeated",
    )
    add(
        "--input-data",
        action="append",
        metavar="random|zero|PATH",
        help="a JSON file, or a folder with a file for each input; may be repeated "
        "(default: random)",
    )
    add(
        "--input-tensor-format",
        type=str.lower,
        choices=("binary", "json"),
        help="how tensors travel over HTTP, both ways (default: binary, if the server can)",
    )
    add(
        "--sequence-length",
        type=int,
        metavar="N",
        help="requests in each sequence, for a sequence model (default: 20, or as in the file)",
    )
    add(
        "--streaming",
        "--async",
        "-a",
        action="store_true",
        help="accepted and not needed: a decoupled model is always measured over streams",
    )
    add("--token-file", type=as_path, metavar="FILE", help="holds the server's bearer token")
    add("--ssl-grpc-use-ssl", action="store_true", help="the same as -u grpcs://HOST:PORT")
    add(
        "--ssl-https-ca-certificates-file",
        "--ssl-grpc-root-certifications-file",
        dest="ca_file",
        metavar="FILE",
        help="certificates to trust in place of this machine's",
    )
    add(
        "-f",
        dest="csv_file",
        help="write perf_analyzer's CSV, with times in microseconds; Client Send and Client Recv "
        "are empty, as Network+Server Send/Recv includes them. If any level is marked, a last "
        "column holds the marks",
    )


def run(args: argparse.Namespace) -> int:
    csv_file = None if args.csv_file is None else as_output_path(args.csv_file)
    if csv_file:
        _check_writable(csv_file)
    benchmark = _start(args)
    interrupted = False
    try:
        _show_progress(benchmark)
    except KeyboardInterrupt:
        interrupted = True
        benchmark.stop()
    try:
        benchmark.result()
    finally:  # a failure at a high level should not cost the levels before it
        if benchmark.runs or interrupted:
            print(benchmark.runs, flush=True)  # the CSV may go to the same place
        if benchmark.runs and csv_file:
            _write_csv(csv_file, benchmark.runs)
    if interrupted:
        print("Interrupted; these results are partial.", file=sys.stderr)
    return _INTERRUPTED if interrupted else 0


def _start(args: argparse.Namespace) -> "Benchmark":
    from workbench._lab.load.jobs import Benchmark
    from workbench._triton.access import Access, read_token
    from workbench._triton.client import Endpoint

    rates, distribution = args.request_rate_range, args.request_distribution or "constant"
    if args.request_distribution and not rates:
        print("--request-distribution has no effect without --request-rate-range.", file=sys.stderr)
    sources = args.input_data or ["random"]
    if len(sources) > 1 and {"random", "zero"} & set(sources):
        raise RequestError("--input-data takes random, or zero, or paths, but not a mixture")
    url = args.url or ("localhost:8001" if args.ssl_grpc_use_ssl else "localhost")
    if args.ssl_grpc_use_ssl:
        url = "grpcs://" + url.removeprefix("grpc://").removeprefix("grpcs://")
    access = Access.of(args.token_file and read_token(args.token_file), args.ca_file)
    return Benchmark(
        Endpoint.parse(url, args.protocol, access),
        args.model,
        version=args.model_version,
        concurrency=None if rates else args.concurrency_range,
        rate=rates,
        arrivals={"constant": "even"}.get(distribution, distribution) if rates else None,
        seconds=args.measurement_interval and args.measurement_interval / 1000,
        binary=args.input_tensor_format and args.input_tensor_format == "binary",
        inputs=sources[0] if len(sources) == 1 else [Path(source) for source in sources],
        shapes=dict(args.shape or ()),
        batch_size=args.batch_size,
        sequence_length=args.sequence_length,
    )


def _show_progress(benchmark: "Benchmark") -> None:
    """A line as each level ends, and now and then during a long one. They go to stderr."""
    from workbench._lab.figures import with_marks

    shown, last_line = 0, time.monotonic()
    while not benchmark.done:
        lines = [
            f"{with_marks(run.settings.traffic, run.marks)}: {run.throughput:,.1f} requests/s, "
            f"mean latency {run.latency_ms['mean']:,.2f} ms"
            for run in benchmark.runs[shown:]
        ]
        shown += len(lines)
        if lines or time.monotonic() - last_line > _PROGRESS_SECONDS:
            print("\n".join(lines) or benchmark.stage, file=sys.stderr)
            last_line = time.monotonic()
        time.sleep(0.05)


def _milliseconds(text: str) -> int:
    if not text.isdecimal() or int(text) < 10:
        raise argparse.ArgumentTypeError(f"give whole milliseconds, 10 or more, not {text!r}")
    return int(text)


def _levels(text: str) -> list[float]:
    try:
        numbers = [float(part) for part in text.split(":")]
    except ValueError:
        numbers = []
    if not 1 <= len(numbers) <= 3 or not all(map(math.isfinite, numbers)):
        raise argparse.ArgumentTypeError(f"write it like 4, 1:8 or 1:10:3, not {text!r}")
    start, end, step = numbers + [numbers[0], 1.0][len(numbers) - 1 :]
    if not (0 < start <= end and step > 0):
        raise argparse.ArgumentTypeError(
            f"START and STEP must be above 0, and END at least START, unlike in {text!r}"
        )
    steps = (end - start) / step + 1e-9  # 0.1:0.3:0.1 includes 0.3
    if steps >= _MAX_LEVELS:
        raise argparse.ArgumentTypeError(f"{text} is more than {_MAX_LEVELS:,} levels; raise STEP")
    levels = [round(start + index * step, 9) for index in range(int(steps) + 1)]
    return [int(level) if level.is_integer() else level for level in levels]


def _check_writable(path: Path) -> None:
    """Before measuring, so that a mistyped folder does not cost a whole sweep."""
    target = path if path.exists() else path.parent
    if path.is_dir() or not path.parent.is_dir() or not os.access(target, os.W_OK):
        raise WorkbenchError(f"cannot write {path}; give -f a file in a folder you can write to")


def _write_csv(path: Path, runs: Sequence["Run"]) -> None:
    level = "Request Rate" if runs[0].settings.traffic.rate else "Concurrency"
    rows: list[list[object]] = [[level, *_CSV_COLUMNS], *map(_csv_row, runs)]
    if runs[0].responses is not None:
        rates = [f"{run.responses_per_second:g}" for run in runs]
        for row, rate in zip(rows, ["Response Throughput", *rates], strict=True):
            row.insert(2, rate)
    if any(run.marks for run in runs):
        for row, marks in zip(
            rows, ["Marks", *(", ".join(run.marks) for run in runs)], strict=True
        ):
            row.append(marks)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    write_file(path, text.getvalue().encode())


def _csv_row(run: "Run") -> list[object]:
    settings, server = run.settings, run._server
    steps = [server.queue_ms, server.input_ms, server.infer_ms, server.output_ms] if server else []
    outside = max(run.latency_ms["mean"] - sum(steps), 0)
    percentiles = [run.latency_ms[key] for key in ("p50", "p90", "p95", "p99")]
    times_ms = [math.nan, outside, *(steps or [math.nan] * 4), math.nan, *percentiles]
    return [
        f"{settings.traffic.rate or settings.traffic.concurrency:g}",
        f"{run.throughput * settings.batch_size:g}",
        *("" if math.isnan(ms) else round(ms * 1000) for ms in times_ms),
    ]
