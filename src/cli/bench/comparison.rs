//! Sets measured latencies beside the peer's, the fastest LSTM's and the paper's: as records, tables and a chart.

use clap::ValueEnum;
use gcnn::bench::latency::{Case, Published};
use gcnn::bench::peer::{Peer, PeerTime};
use gcnn::bench::{Size, Timing};
use gcnn::plot::{Axis, Chart, Curve};
use serde_json::{Value, json};

use crate::cli::output::grouped;
use crate::cli::table::{Table, duration, ratio, rounded};

pub(super) struct Row {
    pub model: String,
    pub is_lstm: bool,
    pub case: Case,
    pub size: Size,
    pub timing: Timing,
    pub published: Option<Published>,
}

pub(super) struct Comparison {
    rows: Vec<Row>,
    peer: Peer,
}

/// How many times sooner a GCNN is done than the fastest LSTM.
struct Lead {
    factor: f64,
    over: String,
}

impl Comparison {
    pub fn new(peer: Peer) -> Comparison {
        Comparison { rows: Vec::new(), peer }
    }

    pub fn push(&mut self, row: Row) {
        self.rows.push(row);
    }

    pub fn record(&self, row: &Row) -> Value {
        let peer = self.peer(row, None);
        let lead = self.lead(row);
        json!({
            "bench": "latency", "model": row.model, "case": row.case, "batch": row.size.batch, "length": row.size.length,
            "median_seconds": row.timing.median, "p99_seconds": row.timing.p99,
            "spread": row.timing.spread, "repeats": row.timing.runs,
            "tokens_per_second": row.size.tokens() as f64 / row.timing.median,
            "peer_seconds": peer.map(|peer| peer.median_seconds), "peer_form": peer.map(|peer| &peer.form),
            "lead": lead.as_ref().map(|lead| lead.factor), "lead_over": lead.map(|lead| lead.over),
        })
    }

    /// One for each case that was measured, and notes on how to read them.
    pub fn tables(&self) -> String {
        let mut parts: Vec<String> = Case::value_variants().iter().filter_map(|&case| self.table(case)).collect();
        let mut notes = Vec::new();
        if self.rows.iter().any(|row| self.lead(row).is_some()) {
            notes.push("The lead is over the fastest LSTM that was measured, whether gcnn or PyTorch ran it.");
        }
        let on_cudnn = |row: &Row| self.peer(row, None).is_some_and(|peer| peer.device.starts_with("cuda"));
        if !self.rows.iter().any(|row| row.is_lstm && on_cudnn(row)) {
            notes.push("cuDNN was not measured: --peer adds the results of PyTorch's LSTM on a GPU.");
        }
        if self.rows.iter().any(|row| row.published.is_some()) {
            notes.push("The paper's figures are tokens/s from its Table 4, on hardware that it does not name.");
        }
        parts.push(notes.join("\n"));
        parts.join("\n").trim_end().to_owned()
    }

    /// The sweep, or without one the sentence and the long sequence.
    pub fn chart(&self, device_name: &str) -> Chart {
        let has_sweep = self.rows.iter().any(|row| row.case == Case::Sweep);
        let has_batches = self.rows.iter().any(|row| row.case == Case::Sweep && row.size.batch > 1);
        let mut curves: Vec<Curve> = Vec::new();
        for row in self.rows.iter().filter(|row| row.case == Case::Sweep || !has_sweep) {
            let batch =
                if has_batches || row.size.batch > 1 { format!(", batch {}", row.size.batch) } else { String::new() };
            let kind = if row.case == Case::Token { ", generating" } else { "" };
            let peer = self.peer(row, None).map(|peer| (" in PyTorch", peer.median_seconds));
            for (engine, seconds) in [("", row.timing.median)].into_iter().chain(peer) {
                let label = format!("{}{engine}{batch}{kind}", row.model);
                let point = (row.size.length as f64, 1e3 * seconds);
                match curves.iter_mut().find(|line| line.label == label) {
                    Some(line) => line.points.push(point),
                    None => curves.push(Curve { label, points: vec![point], dotted: true }),
                }
            }
        }
        Chart {
            title: format!("Scoring latency on {device_name}"),
            x: Axis { label: "tokens in a sequence", logarithmic: true },
            y: Axis { label: "median milliseconds", logarithmic: true },
            curves,
        }
    }

    fn table(&self, case: Case) -> Option<String> {
        let mut rows: Vec<&Row> = self.rows.iter().filter(|row| row.case == case).collect();
        rows.sort_by_key(|row| (row.size.batch, row.size.length));
        let title = match (case, rows.first()?.size) {
            (Case::Throughput, Size { batch, length }) => format!("Throughput: {batch} sequences of {length} tokens"),
            (Case::Responsiveness, size) => format!("Responsiveness: one sequence of {} tokens", grouped(size.length)),
            (Case::Sentence, size) => format!("One sentence of {} words", size.length - 1),
            (Case::Token, _) => "One generated token".into(),
            (Case::Sweep, _) => "Latency by size".into(),
        };
        let as_speed = matches!(case, Case::Throughput | Case::Responsiveness);
        let mut table = Table::new(&[
            "model",
            "batch",
            "length",
            if as_speed { "tokens/s" } else { "median" },
            "99th percentile",
            "PyTorch eager",
            "PyTorch graph",
            "PyTorch best",
            "its form",
            "speed-up",
            "lead",
            "over",
            "paper, CPU",
            "paper, GPU",
        ]);
        for row in rows {
            let show =
                |seconds: f64| if as_speed { rounded(row.size.tokens() as f64 / seconds) } else { duration(seconds) };
            let in_mode = |mode| self.peer(row, Some(mode)).filter(|_| case == Case::Sentence);
            let best = self.peer(row, None);
            let lead = self.lead(row);
            let is_sweep = case == Case::Sweep;
            let cells = [
                Some(row.model.clone()),
                is_sweep.then(|| grouped(row.size.batch).to_string()),
                is_sweep.then(|| grouped(row.size.length).to_string()),
                Some(show(row.timing.median)),
                (!as_speed).then(|| row.tail_latency()),
                in_mode("eager").map(|peer| show(peer.median_seconds)),
                in_mode("graph").map(|peer| show(peer.median_seconds)),
                best.map(|peer| show(peer.median_seconds)),
                best.map(|peer| peer.form.clone()),
                best.map(|peer| ratio(peer.median_seconds / row.timing.median)),
                lead.as_ref().map(|lead| ratio(lead.factor)),
                lead.map(|lead| lead.over),
                row.published.and_then(|paper| paper.cpu).map(|speed| grouped(speed).to_string()),
                row.published.map(|paper| grouped(paper.gpu).to_string()),
            ];
            table.push(cells.map(Option::unwrap_or_default));
        }
        Some(format!("{title}\n\n{table}"))
    }

    fn peer(&self, row: &Row, mode: Option<&str>) -> Option<&PeerTime> {
        self.peer.best(&row.model, row.case, row.size, mode)
    }

    fn lead(&self, row: &Row) -> Option<Lead> {
        let rivals = self.rows.iter().filter(|rival| rival.is_lstm && (rival.case, rival.size) == (row.case, row.size));
        let times = rivals.flat_map(|rival| {
            let peer = self.peer(rival, None).map(|peer| (peer.median_seconds, format!("{} in PyTorch", rival.model)));
            [(rival.timing.median, rival.model.clone())].into_iter().chain(peer)
        });
        let (seconds, over) = times.min_by(|a, b| a.0.total_cmp(&b.0)).filter(|_| !row.is_lstm)?;
        Some(Lead { factor: seconds / row.timing.median, over })
    }
}

impl Row {
    /// Of fewer than 100 runs it is only the slowest, and says so.
    fn tail_latency(&self) -> String {
        let Timing { p99, runs, .. } = self.timing;
        if runs < 100 { format!("(of {runs}) {}", duration(p99)) } else { duration(p99) }
    }
}
