//! Clipping, and the three optimisers. Nesterov's step is in fairseq's form, where the velocity includes the learning
//! rate, and the others are in PyTorch's.

use std::collections::BTreeMap;

use gcnn::Step;

use crate::suite::support::{Tensors, Values};

type Matrix = Vec<Vec<f64>>;

#[derive(Default)]
pub struct Optimizer {
    /// Each parameter's running means, of its gradient and of that one's square.
    means: BTreeMap<String, [Vec<f64>; 2]>,
    previous_lr: Option<f64>,
    updates: i32,
}

/// Whether a [`Design`](crate::suite::support::Design)'s parameter is a matrix, and not its gains or biases.
fn is_matrix(name: &str) -> bool {
    name.contains(".weight") && !name.ends_with("weight_g")
}

/// Whether it is a matrix that has no row for each word. Of the softmax's, only the tails' projections are.
pub fn is_hidden_matrix(name: &str) -> bool {
    let is_table = name.starts_with("embedding") || (name.starts_with("output") && !name.ends_with(".0.weight"));
    is_matrix(name) && !is_table
}

impl Optimizer {
    /// Returns the gradient's norm before clipping.
    pub fn update(&mut self, parameters: &mut Tensors, gradients: &Tensors, step: &Step) -> f64 {
        let norm = gradients.values().flat_map(|values| &values.data).map(|g| g * g).sum::<f64>().sqrt();
        let scale = if step.clip > 0.0 { (f64::from(step.clip) / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let lr = f64::from(step.lr);
        let ratio = lr / self.previous_lr.unwrap_or(lr);
        self.previous_lr = Some(lr);
        self.updates += 1;
        for (name, values) in parameters {
            let gradient: Vec<f64> = gradients[name].data.iter().map(|g| scale * g).collect();
            let means = self.means.entry(name.clone()).or_insert_with(|| [(); 2].map(|()| vec![0.0; gradient.len()]));
            let is_table = is_matrix(name) && !is_hidden_matrix(name);
            match step.optimizer {
                gcnn::Optimizer::Nesterov => nesterov(values, &mut means[0], &gradient, step, ratio),
                gcnn::Optimizer::Muon if is_hidden_matrix(name) => muon(values, &mut means[0], &gradient, step),
                _ if is_table => {
                    adamw(values, means, &gradient, step, lr * f64::from(step.table_lr_scale), self.updates)
                }
                _ => adamw(values, means, &gradient, step, lr, self.updates),
            }
        }
        norm
    }
}

/// `ratio` is this step's rate over the last one's.
fn nesterov(values: &mut Values, velocity: &mut [f64], gradient: &[f64], step: &Step, ratio: f64) {
    let [lr, m, decay] = [step.lr, step.momentum, step.weight_decay].map(f64::from);
    for ((p, u), g) in values.data.iter_mut().zip(velocity).zip(gradient) {
        *p = *p * (1.0 - lr * decay) + m * m * ratio * *u - (1.0 + m) * lr * g;
        *u = m * ratio * *u - lr * g;
    }
}

fn adamw(
    values: &mut Values,
    [means, squares]: &mut [Vec<f64>; 2],
    gradient: &[f64],
    step: &Step,
    lr: f64,
    count: i32,
) {
    let [beta1, beta2] = step.betas.map(f64::from);
    for (((p, m), v), g) in values.data.iter_mut().zip(means).zip(squares).zip(gradient) {
        *m += (1.0 - beta1) * (g - *m);
        *v += (1.0 - beta2) * (g * g - *v);
        let mean = *m / (1.0 - beta1.powi(count));
        let square = *v / (1.0 - beta2.powi(count));
        *p = *p * (1.0 - lr * f64::from(step.weight_decay)) - lr * mean / (square.sqrt() + 1e-8);
    }
}

/// A convolution's file has a column for each output, so its taps and inputs are the rows of one matrix.
fn muon(values: &mut Values, means: &mut [f64], gradient: &[f64], step: &Step) {
    let [lr, momentum, decay] = [step.lr, step.momentum, step.weight_decay].map(f64::from);
    let mut direction = Vec::new();
    for (mean, g) in means.iter_mut().zip(gradient) {
        *mean += (1.0 - momentum) * (g - *mean);
        direction.push(g + momentum * (*mean - g));
    }
    let norm = direction.iter().map(|x| x * x).sum::<f64>().sqrt().max(1e-7);
    let columns = values.shape[values.shape.len() - 1];
    let mut x: Matrix = direction.chunks(columns).map(|row| row.iter().map(|x| x / norm).collect()).collect();
    for _ in 0..5 {
        let once = times_transposed(&times_transposed(&x, &x), &transposed(&x));
        let twice = times_transposed(&times_transposed(&x, &x), &transposed(&once));
        for ((x, once), twice) in x.iter_mut().flatten().zip(once.iter().flatten()).zip(twice.iter().flatten()) {
            *x = 3.4445 * *x - 4.775 * once + 2.0315 * twice;
        }
    }
    let scale = 0.2 * (x.len().max(columns) as f64).sqrt();
    for (p, x) in values.data.iter_mut().zip(x.iter().flatten()) {
        *p = *p * (1.0 - lr * decay) - lr * scale * x;
    }
}

fn transposed(matrix: &Matrix) -> Matrix {
    (0..matrix[0].len()).map(|column| matrix.iter().map(|row| row[column]).collect()).collect()
}

/// `a · bᵀ`.
fn times_transposed(a: &Matrix, b: &Matrix) -> Matrix {
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum();
    a.iter().map(|row| b.iter().map(|other| dot(row, other)).collect()).collect()
}
