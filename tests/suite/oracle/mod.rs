//! What a [`Design`] computes, in f64 and straight from the definitions. It shares no code with the crate.

mod autodiff;
mod gates;
mod masks;
mod optimizer;
pub mod tests;

use std::collections::BTreeMap;

use autodiff::{Graph, Var};
use gates::{Curve, Formula};
pub use masks::Masks;
pub use optimizer::{Optimizer, is_hidden_matrix};

use super::support::{Design, Node, Operation, Output, Sequence, Tensors, Values};

/// A finished forward pass.
pub struct Pass<'a> {
    builder: Builder<'a>,
    /// The log-probabilities, with one row per target.
    logprobs: Var,
}

struct Builder<'a> {
    graph: Graph,
    parameters: &'a Tensors,
    /// The parameters that have been used.
    leaves: BTreeMap<String, Var>,
    /// For each row, how many rows of its sequence come before it.
    offsets: Vec<usize>,
}

impl<'a> Pass<'a> {
    pub fn new(design: &Design, parameters: &'a Tensors, sequences: &[Sequence], masks: Masks) -> Pass<'a> {
        let mut inputs = vec![];
        let mut offsets = vec![];
        let mut scored_rows = vec![];
        let mut targets = vec![];
        for sequence in sequences {
            inputs.extend(sequence.inputs.iter().map(|&id| id as usize));
            offsets.extend(0..sequence.inputs.len());
            scored_rows.extend(inputs.len() - sequence.targets.len()..inputs.len());
            targets.extend(sequence.targets.iter().map(|&id| id as usize));
        }
        let mut builder = Builder { graph: Graph::default(), parameters, leaves: BTreeMap::new(), offsets };
        let features = builder.features(design, &inputs, masks);
        let features = builder.graph.select_rows(features, &scored_rows);
        let logprobs = builder.softmax(design, features, &targets);
        Pass { builder, logprobs }
    }

    pub fn logprobs(&self) -> Vec<f64> {
        self.builder.graph.value(self.logprobs).to_vec()
    }

    pub fn loss(&self) -> f64 {
        -self.logprobs().iter().sum::<f64>() / self.logprobs.rows as f64
    }

    /// The gradient of the loss by each parameter.
    pub fn gradients(&self) -> Tensors {
        let Builder { graph, parameters, leaves, .. } = &self.builder;
        let mut gradients = graph.differentiate(self.logprobs, -1.0 / self.logprobs.rows as f64);
        let mut of = |name: &str| Values { shape: parameters[name].shape.clone(), data: gradients.take(leaves[name]) };
        leaves.keys().map(|name| (name.clone(), of(name))).collect()
    }
}

impl Builder<'_> {
    /// Runs the design's operations, and returns the last one's result.
    fn features(&mut self, design: &Design, inputs: &[usize], masks: Masks) -> Var {
        let rows = inputs.len();
        let mut site = 0;
        let mut results: Vec<Var> = Vec::new();
        for (node, (&operation, &width)) in design.operations.iter().zip(&design.widths).enumerate() {
            let name = &design.name(node);
            results.push(match operation {
                Operation::Embed => {
                    let table = self.table(design, node);
                    self.graph.select_rows(table, inputs)
                }
                Operation::Dropout { x } => {
                    let factors = (0..rows * width).map(|at| masks.factor(site, at / width, at % width)).collect();
                    site += 1;
                    let mask = self.graph.leaf(rows, width, factors);
                    self.graph.multiply(results[x], mask)
                }
                Operation::Conv { x, taps, gate, normalized } => {
                    let formula = Formula::of(gate);
                    let outputs = formula.halves() * width;
                    let preactivations = self.convolution(name, results[x], outputs, taps, normalized);
                    let value = self.graph.part(preactivations, 0, width);
                    self.gate(formula, value, preactivations, 1)
                }
                Operation::ScannedConv { x, taps, gate, normalized } => {
                    let formula = Formula::of(gate);
                    let outputs = (formula.halves() + 1) * width;
                    let preactivations = self.convolution(name, results[x], outputs, taps, normalized);
                    let memory = self.scan(preactivations, width);
                    self.gate(formula, memory, preactivations, 2)
                }
                Operation::Linear { x, normalized } => self.linear(name, results[x], width, normalized),
                Operation::Residual { x, skip, scale } => {
                    let sum = self.graph.add(results[x], results[skip]);
                    let scale = self.graph.filled(rows, width, f64::from(scale));
                    self.graph.multiply(sum, scale)
                }
                Operation::Lstm { x } => self.lstm(name, results[x], width),
            });
        }
        results[results.len() - 1]
    }

    /// An embedding's rows. One that is tied has each cluster's in a matrix of its own.
    fn table(&mut self, design: &Design, embedding: Node) -> Var {
        let width = design.widths[embedding];
        if !matches!(design.output, Output::Tied(tied, _) if tied == embedding) {
            return self.parameter(&design.name(embedding), "weight", &[design.vocab_size, width]);
        }
        let clusters = tied_clusters(design, embedding).into_iter().zip(design.clusters());
        let words = clusters.map(|((name, entries), ids)| {
            let matrix = self.parameter(&name, "weight", &[entries, width]);
            self.graph.select_rows(matrix, &(0..ids.len()).collect::<Vec<_>>())
        });
        let words = words.collect();
        self.graph.stack(words)
    }

    /// `m[t] = (1 − σ(f[t])) · m[t−1] + σ(f[t]) · a[t]`.
    fn scan(&mut self, preactivations: Var, width: usize) -> Var {
        let zeros = self.graph.filled(1, width, 0.0);
        let mut memories = Vec::new();
        for row in 0..preactivations.rows {
            let own = self.graph.select_rows(preactivations, &[row]);
            let [a, f] = [0, 1].map(|part| self.graph.part(own, part, width));
            let taken = self.sigmoid(f);
            let left = self.graph.map(taken, |taken| 1.0 - taken, |_| -1.0);
            let kept = self.graph.multiply(left, if self.offsets[row] == 0 { zeros } else { memories[row - 1] });
            let added = self.graph.multiply(taken, a);
            memories.push(self.graph.add(kept, added));
        }
        self.graph.stack(memories)
    }

    fn convolution(&mut self, name: &str, x: Var, outputs: usize, taps: usize, normalized: bool) -> Var {
        let windows = self.graph.gather(x, (x.rows, taps * x.columns), |row, column| {
            let delay = taps - 1 - column / x.columns;
            (delay <= self.offsets[row]).then(|| (row - delay, column % x.columns))
        });
        let stored = self.parameter(name, if normalized { "weight_v" } else { "weight" }, &[taps, x.columns, outputs]);
        let matrix = self.graph.transpose(stored);
        let gains = normalized.then(|| self.parameter(name, "weight_g", &[1, 1, outputs]));
        let biases = self.parameter(name, "bias", &[outputs]);
        self.affine(windows, matrix, gains, biases)
    }

    fn linear(&mut self, name: &str, x: Var, outputs: usize, normalized: bool) -> Var {
        let matrix = self.parameter(name, if normalized { "weight_v" } else { "weight" }, &[outputs, x.columns]);
        let gains = normalized.then(|| self.parameter(name, "weight_g", &[outputs, 1]));
        let gains = gains.map(|column| self.graph.transpose(column));
        let biases = self.parameter(name, "bias", &[outputs]);
        self.affine(x, matrix, gains, biases)
    }

    /// `x · matrixᵀ + biases`. With `gains`, each row of the matrix is first scaled to the length of its gain.
    fn affine(&mut self, x: Var, matrix: Var, gains: Option<Var>, biases: Var) -> Var {
        let graph = &mut self.graph;
        let mut y = graph.product(x, matrix);
        if let Some(gains) = gains {
            let ones = graph.filled(1, matrix.columns, 1.0);
            let squares = graph.multiply(matrix, matrix);
            let squared_norms = graph.product(ones, squares);
            let inverse_norms = graph.map(squared_norms, |x| x.powf(-0.5), |x| -0.5 * x.powf(-1.5));
            let scales = graph.multiply(gains, inverse_norms);
            let scales = graph.select_rows(scales, &vec![0; x.rows]);
            y = graph.multiply(y, scales);
        }
        let biases = graph.select_rows(biases, &vec![0; x.rows]);
        graph.add(y, biases)
    }

    /// The factor, if the unit has one, is this `part` of the pre-activations.
    fn gate(&mut self, formula: Formula, value: Var, preactivations: Var, part: usize) -> Var {
        let value = self.apply(formula.value, value);
        let Some(curve) = formula.factor else { return value };
        let factor = self.graph.part(preactivations, part, value.columns);
        let factor = self.apply(curve, factor);
        self.graph.multiply(value, factor)
    }

    fn apply(&mut self, curve: Curve, x: Var) -> Var {
        match curve {
            Curve::Identity => x,
            Curve::Sigmoid => self.sigmoid(x),
            Curve::Tanh => self.tanh(x),
            Curve::Relu => self.graph.map(x, |x| x.max(0.0), |x| f64::from(x > 0.0)),
        }
    }

    fn lstm(&mut self, name: &str, x: Var, width: usize) -> Var {
        let input_matrix = self.parameter(name, "weight_ih", &[4 * width, x.columns]);
        let recurrent_matrix = self.parameter(name, "weight_hh", &[4 * width, width]);
        let [input_biases, recurrent_biases] =
            ["bias_ih", "bias_hh"].map(|bias| self.parameter(name, bias, &[4 * width]));
        let from_inputs = self.affine(x, input_matrix, None, input_biases);

        let zeros = self.graph.filled(1, width, 0.0);
        let mut hidden = zeros;
        let mut cell = zeros;
        let mut outputs = Vec::new();
        for row in 0..x.rows {
            if self.offsets[row] == 0 {
                hidden = zeros;
                cell = zeros;
            }
            let from_input = self.graph.select_rows(from_inputs, &[row]);
            let from_hidden = self.affine(hidden, recurrent_matrix, None, recurrent_biases);
            let gates = self.graph.add(from_input, from_hidden);
            let [i, f, g, o] = [0, 1, 2, 3].map(|part| self.graph.part(gates, part, width));
            let i = self.sigmoid(i);
            let f = self.sigmoid(f);
            let g = self.tanh(g);
            let o = self.sigmoid(o);
            let kept = self.graph.multiply(f, cell);
            let added = self.graph.multiply(i, g);
            cell = self.graph.add(kept, added);
            let squashed = self.tanh(cell);
            hidden = self.graph.multiply(o, squashed);
            outputs.push(hidden);
        }
        self.graph.stack(outputs)
    }

    /// The logits of the head, which is cluster 0, or of a tail.
    fn logits(&mut self, design: &Design, cluster: usize, x: Var) -> Var {
        match &design.output {
            Output::Full => self.linear("output", x, design.vocab_size, design.weight_norm),
            Output::Tied(embedding, _) => {
                let (name, entries) = &tied_clusters(design, *embedding)[cluster];
                self.linear(name, x, *entries, false)
            }
            Output::Adaptive(cutoffs) if cluster == 0 => {
                let head = self.parameter("output", "head.weight", &[cutoffs[0] + cutoffs.len(), x.columns]);
                self.graph.product(x, head)
            }
            Output::Adaptive(_) => {
                let tail = format!("output.tail.{}", cluster - 1);
                let width = x.columns / 4usize.pow(cluster as u32);
                let projection = self.parameter(&tail, "0.weight", &[width, x.columns]);
                let words = self.parameter(&tail, "2.weight", &[design.clusters()[cluster].len(), width]);
                let narrowed = self.graph.product(x, projection);
                self.graph.product(narrowed, words)
            }
        }
    }

    fn softmax(&mut self, design: &Design, x: Var, targets: &[usize]) -> Var {
        let clusters = design.clusters();
        let logits = self.logits(design, 0, x);
        let class = |&word: &usize| match clusters[1..].iter().position(|ids| ids.contains(&word)) {
            Some(tail) => clusters[0].end + tail,
            None => word,
        };
        let classes: Vec<usize> = targets.iter().map(class).collect();
        let mut logprobs = self.choose(logits, &classes);

        for (cluster, ids) in clusters.iter().enumerate().skip(1) {
            let rows: Vec<usize> = (0..x.rows).filter(|&row| ids.contains(&targets[row])).collect();
            let members = self.graph.select_rows(x, &rows);
            let logits = self.logits(design, cluster, members);
            let entries: Vec<usize> = rows.iter().map(|&row| targets[row] - ids.start).collect();
            let within = self.choose(logits, &entries);
            // Rows whose target is not in this tail get zero from it.
            let within = self.graph.gather(within, (x.rows, 1), |row, _| Some((rows.binary_search(&row).ok()?, 0)));
            logprobs = self.graph.add(logprobs, within);
        }
        logprobs
    }

    /// The log-probability of one column of each row.
    fn choose(&mut self, logits: Var, columns: &[usize]) -> Var {
        let logprobs = self.graph.log_softmax(logits);
        self.graph.gather(logprobs, (logits.rows, 1), |row, _| Some((row, columns[row])))
    }

    fn sigmoid(&mut self, x: Var) -> Var {
        self.graph.map(x, |x| 1.0 / (1.0 + (-x).exp()), |x| 0.5 / (1.0 + x.cosh()))
    }

    fn tanh(&mut self, x: Var) -> Var {
        self.graph.map(x, f64::tanh, |x| x.cosh().powi(-2))
    }

    /// A parameter as a matrix whose columns are its last dimension.
    fn parameter(&mut self, owner: &str, field: &str, shape: &[usize]) -> Var {
        let name = format!("{owner}.{field}");
        let values = self.parameters.get(&name).unwrap_or_else(|| panic!("the network has no {name}"));
        assert_eq!(values.shape, shape, "the shape of {name}");
        let columns = shape[shape.len() - 1];
        let leaf = || self.graph.leaf(values.data.len() / columns, columns, values.data.clone());
        *self.leaves.entry(name).or_insert_with(leaf)
    }
}

/// The name and the number of rows of each of a tied embedding's matrices.
fn tied_clusters(design: &Design, embedding: Node) -> Vec<(String, usize)> {
    let name = design.name(embedding);
    let clusters = design.clusters();
    let tails = clusters[1..].iter().enumerate().map(|(tail, ids)| (format!("{name}.tail.{tail}"), ids.len()));
    [(name.clone(), clusters[0].len() + clusters.len() - 1)].into_iter().chain(tails).collect()
}
