//! Clipping and Nesterov's step in fairseq's form, where the velocity includes the learning rate.

use std::collections::BTreeMap;

use gcnn::Step;

use crate::suite::support::Tensors;

#[derive(Default)]
pub struct Optimizer {
    velocities: BTreeMap<String, Vec<f64>>,
    previous_lr: Option<f64>,
}

impl Optimizer {
    /// Returns the gradient's norm before clipping.
    pub fn update(&mut self, parameters: &mut Tensors, gradients: &Tensors, step: &Step) -> f64 {
        let [lr, m, clip, decay] = [step.lr, step.momentum, step.clip, step.weight_decay].map(f64::from);
        let norm = gradients.values().flat_map(|values| &values.data).map(|g| g * g).sum::<f64>().sqrt();
        let scale = if clip > 0.0 { (clip / (norm + 1e-6)).min(1.0) } else { 1.0 };
        let ratio = lr / self.previous_lr.unwrap_or(lr);
        self.previous_lr = Some(lr);
        for (name, values) in parameters {
            let velocity = self.velocities.entry(name.clone()).or_insert_with(|| vec![0.0; values.data.len()]);
            for ((p, u), g) in values.data.iter_mut().zip(velocity).zip(&gradients[name].data) {
                *p = *p * (1.0 - lr * decay) + m * m * ratio * *u - (1.0 + m) * lr * scale * g;
                *u = m * ratio * *u - lr * scale * g;
            }
        }
        norm
    }
}
