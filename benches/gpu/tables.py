"""The report's tables of kernels, latencies, profiles, tuning and training."""

from collections import defaultdict

from peer.cli import PASSES

from .figures import Figures, matches, seconds
from .markdown import batch_size, duration, number, ratio, table
from .results import Record, Results
from .sizes import Case
from .targets import TERABYTES, TFLOPS


def kernel_table(case: Case, figures: Figures) -> str:
    """A column for each pass, and a row for each of gcnn's variants and of the peer's forms."""
    is_update = case["kernel"] == "update"
    unit, passes = (TERABYTES, [None]) if is_update else (TFLOPS, list[str | None](PASSES))
    rows: dict[str, dict[str | None, Record]] = defaultdict(dict)
    for family, records in figures.gcnn.items():
        for record in (record for record in records if matches(record, case)):
            variant = f"auto, {family}" if record["variant"] == "auto" else record["variant"]
            rows[f"gcnn {variant}{', unfused' if record.get('fused') is False else ''}"][record["pass"]] = record
    libraries = {"bare-matmul": "cuBLAS, products alone", "bare-conv": "cuDNN, convolution alone"}
    rivals = figures.rivals(case)
    for record in sorted(rivals.measured, key=seconds, reverse=True):
        library = libraries.get(record["form"].rpartition("-")[0]) if record["device"] != "cpu" else None
        rows[library or f"PyTorch {record['form']}"][record["pass"]] = record

    def cell(record: Record | None) -> str:
        return f"{unit.show(record)}, {duration(seconds(record))}" if record else ""

    cells = [[name, *(cell(rows[name].get(each)) for each in passes)] for name in sorted(rows, key=str.swapcase)]
    sizes = ", ".join(f"{key} {value}" for key, value in case.items() if key not in ("bench", "kernel"))
    note = f"\n\nNote: {caveat}." if (caveat := rivals.caveat()) and rows else ""
    return f"### {case['kernel']}: {sizes}\n\n{table(['', *(each or 'update' for each in passes)], cells)}{note}"


def latency_table(figures: Figures) -> str:
    family = "hopper" if figures.ours({"bench": "latency"}) else "portable"
    keys, order = ("bench", "case", "batch", "length", "model"), [*figures.scale.latency_cases, "sweep"]
    timed = {
        tuple(map(record.get, keys)): record for record in figures.gcnn[family] if record.get("bench") == "latency"
    }
    rows = []
    for ours in sorted(timed.values(), key=lambda record: (order.index(record["case"]), record["length"])):
        case = {key: ours[key] for key in keys}
        rivals, baseline = figures.rivals(case), case | {"model": figures.scale.lstm}
        best, lstm_rivals = rivals.best(), figures.rivals(baseline)
        lstms = [record for record in (figures.ours(baseline, family), lstm_rivals.best()) if record]
        lead, notes = "", [rivals.caveat()]
        if lstms and case != baseline:
            fastest = min(lstms, key=seconds)
            lead = f"{ratio(seconds(fastest) / seconds(ours))} over {'PyTorch' if 'form' in fastest else 'gcnn'}'s"
            if not lstm_rivals.best(tuple(f"{mode}-lstm" for mode in ("eager", "graph"))):
                notes.append("cuDNN's LSTM was not measured")
            elif lstm_rivals.caveat() not in notes:
                notes.append(f"the LSTM {lstm_rivals.caveat()}" if lstm_rivals.caveat() else "")
        others = [figures.ours(case, "portable"), rivals.best("eager"), rivals.best("graph"), best]
        # Of fewer than 100 runs it would be only the slowest.
        tail = duration(ours["p99_seconds"]) if ours["repeats"] >= 100 else ""
        row = [f"{ours['case']}, {batch_size(ours)}", f"`{ours['model']}`", duration(seconds(ours))]
        row += [
            tail,
            number(ours["tokens_per_second"]),
            *(duration(seconds(other)) if other else "" for other in others),
        ]
        row += [best["form"], ratio(seconds(best) / seconds(ours))] if best else ["", ""]
        rows.append([*row, lead, "; ".join(filter(None, notes))])
    headings = ["case", "model", f"median, {family}", "99th percentile", "tokens/s", "portable"]
    headings += ["PyTorch eager", "PyTorch graph", "PyTorch best", "its form", "ratio", "lead over the LSTM", "note"]
    return table(headings, rows)


def profile_table(record: Record) -> str:
    groups: dict[tuple[str, str], list[Record]] = defaultdict(list)
    for launch in record["profile"]:
        groups[launch["kernel"], launch["pass"]].append(launch)
    rows = []
    for (kernel, direction), launches in sorted(groups.items(), key=lambda group: -total(group[1], "seconds")):
        time, share = total(launches, "seconds"), total(launches, "share")
        rates = [(total(launches, "flops"), 1e12), (total(launches, "bytes"), 1e9)]
        cells = [number(work / time / scale) if work and time else "" for work, scale in rates]
        rows.append([f"`{kernel}`", direction, str(len(launches)), duration(time), f"{share:.1%}", *cells])
    title = f"{record['model']}: {record['bench']}, {batch_size(record)}"
    summary = (
        f"{duration(record['seconds'])} a batch on the {record['kernels']} kernels, {number(record['tflops'])} TFLOP/s,"
        f" peak memory {number(record['peak_bytes'] / 1e9)} GB."
    )
    if "pipelined_seconds" in record:
        summary += f" With the next batch built meanwhile, {duration(record['pipelined_seconds'])}."
    if "unfused_seconds" in record:
        summary += f" Without fused bottleneck blocks, {duration(record['unfused_seconds'])}."
    headings = ["kernel", "pass", "launches", "time", "share", "TFLOP/s", "GB/s"]
    return f"### {title}\n\n{summary}\n\n{table(headings, rows)}"


def total(launches: list[Record], key: str) -> float:
    return float(sum(launch[key] for launch in launches))


def tuning_table(figures: Figures) -> str:
    """The launches at which the formula's choice was beaten, which are where to improve the formula."""
    rows = []
    for record in (record for record in figures.gcnn["tuned"] if record["bench"] == "tune"):
        for findings in record["findings"]:
            for launch in findings["launches"]:
                formula, fastest = launch["trials"][0], min(launch["trials"], key=lambda trial: trial["seconds"])
                if fastest is not formula:
                    work = f"{record['model']}: {findings['task']}, {batch_size(findings)}"
                    rows.append([work, launch["layer"], f"`{launch['kernel']}`", *trial(formula), *trial(fastest)])
    return table(["work", "layer", "kernel", "the formula's choice", "time", "the fastest", "time"], rows)


def trial(record: Record) -> list[str]:
    splits = f", split {record['splits']} ways" if record["splits"] > 1 else ""
    return [record["variant"] + splits, duration(record["seconds"])]


def training_table(results: Results) -> str:
    rows = []
    if results.has_passed("ptb"):
        part = results.parts["ptb"]
        *_, run, test = part.records
        perplexities = [f"{value:.1f}" if value else "" for value in (run["valid_perplexity"], test["perplexity"])]
        rows.append(["`ptb-fast`", f"{run['steps']:,}", *perplexities, f"{part.seconds:g} s"])
    return table(["model", "steps", "validation perplexity", "test perplexity", "time, with the test"], rows)
