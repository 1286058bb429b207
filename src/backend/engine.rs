//! The front of a backend: checks what callers pass, and translates between files' tensors and the parameter store.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::pending::check_finite;
use super::profile::{KernelSamples, KernelTime, Pass, Selection};
use super::step::check_share;
use super::tuning::{Card, Tuning, TuningInfo};
use super::{
    Backend, Carried, DeviceInfo, Dropout, Learn, Optimizer, Options, PendingScores, Precision, Step, Store,
    StoredWeights,
};
use crate::data::{Batch, NO_TARGET};
use crate::error::{Error, Result, ensure};
use crate::random::derive;
use crate::ranks::Team;
use crate::tape::{Network, WeightsId};
use crate::tensor::{Array, Field};
use crate::threads::Limit;

/// Keeps row counts, with the gaps that a backend may add, far inside 32 bits.
pub(crate) const MAX_BATCH_ROWS: usize = 1 << 22;

/// What a training step measured.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The mean negative log-probability of the targets, before the update.
    pub loss: f64,
    /// The gradient's norm, before clipping.
    pub grad_norm: f64,
    /// False if the loss or the gradient was not finite, so that the parameters were left alone.
    pub applied: bool,
}

/// Where a pass stands among those that make one step.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    /// The targets of the whole step, over all ranks.
    pub targets: usize,
    pub is_first: bool,
    pub is_last: bool,
}

impl Part {
    pub fn whole(batch: &Batch) -> Part {
        Part { targets: batch.target_count(), is_first: true, is_last: true }
    }
}

/// A [`Network`] and its parameters on a device. It scores batches and learns from them.
///
/// ```
/// use gcnn::{Engine, Gate, Options, Step, Tape, data::Batch};
///
/// let mut tape = Tape::new(10)?;
/// let x = tape.embed("embedding", 16)?;
/// let h = tape.conv("layer", x, 16, 2, Gate::Glu)?;
/// let mut engine = Engine::new(tape.softmax("output", h)?, &Options::default())?;
///
/// let mut batch = Batch::new();
/// batch.push(&[2, 5, 6], &[5, 6, 2])?;
/// let first = engine.step(&batch, &Step::default())?;
/// let second = engine.step(&batch, &Step::default())?;
/// assert!(second.loss < first.loss);
/// # Ok::<(), gcnn::Error>(())
/// ```
pub struct Engine {
    network: Arc<Network>,
    backend: Box<dyn Backend>,
    info: DeviceInfo,
    /// The limit of [`Options::threads`], for drawing and transposing parameters on the host.
    threads: Option<usize>,
    /// Stands for the parameters' present values on this device. No other engine ever has the same.
    version: u64,
    /// The updates submitted so far.
    pub(crate) steps: u64,
    /// The optimiser whose state the stores hold, once there is any.
    optimizer: Option<Optimizer>,
    /// For each pass that has not been collected, whether it is its step's last.
    uncollected: VecDeque<bool>,
}

fn new_version() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Engine {
    /// Opens a device, and draws the parameters as [`Engine::initialize`] does with seed 1 and no dropout.
    pub fn new(network: Network, options: &Options) -> Result<Engine> {
        let mut engine = Engine::blank(network, options)?;
        engine.initialize(1, 0.0)?;
        Ok(engine)
    }

    /// Opens a device with every parameter zero, for a caller that is about to set them all.
    pub(crate) fn blank(network: Network, options: &Options) -> Result<Engine> {
        let network = Arc::new(network);
        let (backend, info) = super::open(&network, options)?;
        Ok(Engine {
            network,
            backend,
            info,
            threads: options.threads,
            version: new_version(),
            steps: 0,
            optimizer: None,
            uncollected: VecDeque::new(),
        })
    }

    /// What the engine computes.
    pub fn network(&self) -> &Network {
        &self.network
    }

    /// The processor or card that it computes on.
    pub fn device_name(&self) -> &str {
        &self.info.name
    }

    /// The number format in use, which is never [`Precision::Auto`].
    pub fn precision(&self) -> Precision {
        Precision::named(self.info.precision)
    }

    /// Draws all parameters afresh, scaled for training at this `dropout` rate. They are the same on every device.
    pub fn initialize(&mut self, seed: u64, dropout: f32) -> Result<()> {
        check_share("dropout", dropout)?;
        let _limit = self.limit_threads()?;
        self.version = new_version();
        for (id, weights) in self.network.weights.iter().enumerate() {
            let matrix = weights.initial_matrix(derive(seed, id as u64), dropout);
            for field in weights.fields() {
                let values = match field {
                    Field::Matrix => &matrix,
                    Field::Gain => &weights.row_norms(&matrix),
                    Field::Bias => &weights.initial_biases(),
                };
                self.backend.write(Store::Values, id, field, values)?;
            }
        }
        Ok(())
    }

    /// A copy of one of [`Network::parameters`].
    pub fn parameter(&mut self, name: &str) -> Result<Array> {
        self.read(Store::Values, name)
    }

    /// Replaces one of [`Network::parameters`].
    pub fn set_parameter(&mut self, name: &str, array: &Array) -> Result<()> {
        self.write(Store::Values, name, &array.shape, &array.values)
    }

    /// The natural-log probability of each target, in order. One that is not finite is an error.
    pub fn score(&mut self, batch: &Batch) -> Result<Vec<f32>> {
        let mut logprobs = Vec::new();
        self.score_from(batch, &mut [], &mut logprobs)?;
        Ok(logprobs)
    }

    /// Takes one step down the gradient of the batch's mean loss.
    pub fn step(&mut self, batch: &Batch, step: &Step) -> Result<StepReport> {
        self.submit(batch, &mut [], step, Part::whole(batch))?;
        self.collect()
    }

    /// The gradient of the batch's mean loss for every parameter, under the dropout masks that the next step would
    /// use. Nothing is updated.
    pub fn gradients(&mut self, batch: &Batch, step: &Step) -> Result<BTreeMap<String, Array>> {
        let learn = Learn { update: None, ..self.learn(batch, step, Part::whole(batch))? };
        self.backend.submit(batch, &mut [], &learn)?;
        self.backend.collect()?;
        let _limit = self.limit_threads()?;
        let mut gradients = BTreeMap::new();
        for (id, weights) in self.network.weights.iter().enumerate() {
            let mut insert = |field, values| {
                let array = Array { shape: weights.file_shape(field), values: weights.to_file_order(field, values) };
                gradients.insert(weights.tensor_name(field), array);
            };
            let mut matrix = self.backend.read(Store::Gradients, id, Field::Matrix)?;
            if weights.normalized {
                let rows = self.backend.read(Store::Values, id, Field::Matrix)?;
                let gains = self.backend.read(Store::Values, id, Field::Gain)?;
                insert(Field::Gain, weights.backpropagate_norm(&rows, &gains, &mut matrix));
            }
            insert(Field::Matrix, matrix);
            if weights.biased {
                insert(Field::Bias, self.backend.read(Store::Gradients, id, Field::Bias)?);
            }
        }
        Ok(gradients)
    }

    /// The kernels that score `batch`, or that compute its gradients for `step`, in order. This shows what was fused
    /// and which variants were picked. Their names may change between versions.
    pub fn kernels(&mut self, batch: &Batch, step: Option<&Step>) -> Result<Vec<String>> {
        let launches = self.launches(batch, step)?.into_iter();
        Ok(launches.filter(|launch| launch.pass != Pass::Update).map(|launch| launch.kernel).collect())
    }

    /// The names that [`Options::variant`] accepts on this device.
    pub fn variants(&self) -> Vec<&'static str> {
        self.backend.variants()
    }

    /// What the engine runs on and, if that is the CPU for want of a GPU, why.
    pub fn device(&self) -> &DeviceInfo {
        &self.info
    }

    pub(crate) fn limit_threads(&self) -> Result<Limit> {
        Limit::new(self.threads)
    }

    pub(crate) fn shared_network(&self) -> Arc<Network> {
        self.network.clone()
    }

    /// Returns a number that changes whenever the parameters may have.
    pub(crate) fn version(&self) -> u64 {
        self.version
    }

    /// See [`Backend::launched_kernels`].
    pub(crate) fn launched_kernels(&self) -> Vec<String> {
        self.backend.launched_kernels()
    }

    /// See [`Backend::card`].
    pub(crate) fn card(&self) -> Option<&Card> {
        self.backend.card()
    }

    pub(crate) fn tuning(&self) -> Option<&Arc<Tuning>> {
        self.backend.tuning()
    }

    /// See [`Backend::follow`].
    pub(crate) fn follow(&mut self, table: Tuning) -> Result<()> {
        let info = TuningInfo::new(&table, &self.network);
        self.backend.follow(Arc::new(table))?;
        self.info.tuning = Some(info);
        Ok(())
    }

    /// The most memory that parameters, plans and states have held at once, in bytes.
    pub fn peak_bytes(&self) -> usize {
        self.backend.peak_bytes()
    }

    /// A parameter or what an optimiser keeps for it, in its file's layout.
    pub(crate) fn read(&mut self, store: Store, name: &str) -> Result<Array> {
        let _limit = self.limit_threads()?;
        let (id, field) = self.find(name)?;
        let weights = &self.network.weights[id];
        let values = self.backend.read(store, id, field)?;
        Ok(Array { shape: weights.file_shape(field), values: weights.to_file_order(field, values) })
    }

    /// Each field of each of the network's weights, as backends hold them.
    pub(crate) fn values_in_row_order(&mut self) -> Result<Vec<Vec<f32>>> {
        let weights = self.network.weights.iter().enumerate();
        let fields = weights.flat_map(|(id, weights)| weights.fields().map(move |field| (id, field)));
        fields.map(|(id, field)| self.backend.read(Store::Values, id, field)).collect()
    }

    pub(crate) fn write(&mut self, store: Store, name: &str, shape: &[usize], values: &[f32]) -> Result<()> {
        let _limit = self.limit_threads()?;
        let (id, field) = self.find(name)?;
        let weights = &self.network.weights[id];
        let expected = weights.file_shape(field);
        ensure!(
            shape == expected && values.len() == weights.len(field),
            "{name} has the shape {shape:?}, but the model needs {expected:?}"
        );
        self.version = new_version();
        if weights.is_transposed_in_files(field) {
            self.backend.write_transposed(store, id, values, weights.outputs())
        } else {
            self.backend.write(store, id, field, values)
        }
    }

    /// The names and shapes of the parameters for which `optimizer` keeps something in `store`.
    pub(crate) fn kept_by(&self, optimizer: Optimizer, store: Store) -> Vec<(String, Vec<usize>)> {
        let mut kept = Vec::new();
        for (id, weights) in self.network.weights.iter().enumerate() {
            let fields = weights.fields().filter(|&field| optimizer.keeps(store, &self.network, id, field));
            kept.extend(fields.map(|field| (weights.tensor_name(field), weights.file_shape(field))));
        }
        kept
    }

    /// Forgets what earlier steps have gathered, and goes on as if `optimizer` had applied this many `updates`.
    pub(crate) fn start_optimizer(&mut self, optimizer: Optimizer, updates: u64) -> Result<()> {
        if let Some(earlier) = self.optimizer {
            for store in [Store::Momentum, Store::Squares] {
                for (name, shape) in self.kept_by(earlier, store) {
                    self.write(store, &name, &shape, &vec![0.0; shape.iter().product()])?;
                }
            }
        }
        self.backend.set_updates(updates)?;
        self.optimizer = Some(optimizer);
        Ok(())
    }

    /// See [`Backend::freeze`].
    pub(crate) fn freeze(&mut self, stored: &Arc<dyn StoredWeights>) -> bool {
        self.version = new_version();
        self.backend.freeze(stored)
    }

    /// Appends the log-probability of each target; see [`Backend`] for `states`.
    pub(crate) fn score_from(
        &mut self,
        batch: &Batch,
        states: &mut [Option<Carried>],
        logprobs: &mut Vec<f32>,
    ) -> Result<()> {
        let scores = self.start_scoring(batch, states)?;
        self.finish_scoring(scores, logprobs)
    }

    /// The first half of [`Engine::score_from`]. The caller can build and start the next batch before it finishes this.
    pub(crate) fn start_scoring(&mut self, batch: &Batch, states: &mut [Option<Carried>]) -> Result<PendingScores> {
        self.check(batch)?;
        assert!(states.is_empty() || states.len() == batch.segments.len());
        if batch.rows() == 0 { Ok(PendingScores::ready(Vec::new())) } else { self.backend.start_scoring(batch, states) }
    }

    pub(crate) fn finish_scoring(&mut self, scores: PendingScores, logprobs: &mut Vec<f32>) -> Result<()> {
        if !scores.is_ready() {
            self.backend.wait_for(&scores)?;
        }
        check_finite(scores.logprobs())?;
        logprobs.extend_from_slice(scores.logprobs());
        Ok(())
    }

    /// See [`Backend::cluster_logprobs`].
    pub(crate) fn cluster_logprobs(&mut self, states: &[Carried], tail: Option<usize>) -> Result<Vec<f32>> {
        let logprobs = if states.is_empty() { Vec::new() } else { self.backend.cluster_logprobs(states, tail)? };
        check_finite(&logprobs).map(|()| logprobs)
    }

    /// See [`Backend::export_state`].
    pub(crate) fn export_state(&mut self, state: &Carried) -> Result<Vec<u8>> {
        self.backend.export_state(state)
    }

    pub(crate) fn import_state(&mut self, bytes: &[u8]) -> Result<Carried> {
        self.backend.import_state(bytes)
    }

    /// See [`Backend::join`].
    pub(crate) fn join(&mut self, team: &Arc<Team>) -> Result<()> {
        if team.size > 1 { self.backend.join(team) } else { Ok(()) }
    }

    /// Starts a pass, so that the caller can build and submit the next batch before it collects this one.
    pub(crate) fn submit(
        &mut self,
        batch: &Batch,
        states: &mut [Option<Carried>],
        step: &Step,
        part: Part,
    ) -> Result<()> {
        assert!(states.is_empty() || states.len() == batch.segments.len());
        let learn = self.learn(batch, step, part)?;
        if self.optimizer != Some(step.optimizer) {
            self.start_optimizer(step.optimizer, 0)?;
        }
        self.version = new_version();
        self.backend.submit(batch, states, &learn)?;
        self.uncollected.push_back(part.is_last);
        self.steps += u64::from(part.is_last);
        Ok(())
    }

    /// Waits for the oldest step that has not been collected.
    pub(crate) fn collect(&mut self) -> Result<StepReport> {
        while self.uncollected.pop_front() == Some(false) {
            self.backend.collect()?;
        }
        self.backend.collect()
    }

    /// Waits for the passes of a step whose last pass was never submitted. They have changed no parameter.
    pub(crate) fn abandon_step(&mut self) -> Result<()> {
        while self.uncollected.pop_front().is_some() {
            self.backend.collect()?;
        }
        Ok(())
    }

    /// [`Backend::profile`] of scoring, or of a training step.
    pub(crate) fn profile(&mut self, batch: &Batch, step: Option<&Step>) -> Result<Vec<KernelTime>> {
        self.check(batch)?;
        let learn = step.map(|step| self.learn(batch, step, Part::whole(batch))).transpose()?;
        self.backend.profile(batch, learn.as_ref())
    }

    /// [`Backend::launches`] of scoring, or of a training step.
    pub(crate) fn launches(&mut self, batch: &Batch, step: Option<&Step>) -> Result<Vec<KernelTime>> {
        self.check(batch)?;
        let learn = step.map(|step| self.learn(batch, step, Part::whole(batch))).transpose()?;
        if batch.rows() == 0 { Ok(Vec::new()) } else { self.backend.launches(batch, learn.as_ref()) }
    }

    /// [`Backend::time_kernels`] of scoring, or of a training step.
    pub(crate) fn time_kernels(
        &mut self,
        batch: &Batch,
        step: Option<&Step>,
        chosen: Selection,
        repeats: usize,
    ) -> Result<Vec<KernelSamples>> {
        self.check(batch)?;
        let learn = step.map(|step| self.learn(batch, step, Part::whole(batch))).transpose()?;
        self.backend.time_kernels(batch, learn.as_ref(), chosen, repeats)
    }

    fn learn(&self, batch: &Batch, step: &Step, Part { targets, is_first, is_last }: Part) -> Result<Learn> {
        self.precision().check_learns()?;
        step.check()?;
        self.check(batch)?;
        ensure!(targets > 0, "a training batch needs at least one target");
        Ok(Learn {
            dropout: Dropout::new(step.dropout, step.seed, self.steps),
            loss_scale: 1.0 / targets as f32,
            accumulate: !is_first,
            update: is_last.then_some(*step),
        })
    }

    /// No id reaches a kernel without passing here.
    fn check(&self, batch: &Batch) -> Result<()> {
        ensure!(batch.rows() <= MAX_BATCH_ROWS, "a batch holds at most {MAX_BATCH_ROWS} tokens, not {}", batch.rows());
        let size = self.network.vocab_size as u32;
        // These look at every id without a branch, which lets the compiler take several at a time.
        let inputs_fit = batch.inputs.iter().fold(true, |fit, &id| fit & (id < size));
        let targets_fit = batch.targets.iter().fold(true, |fit, &id| fit & ((id < size) | (id == NO_TARGET)));
        if inputs_fit && targets_fit {
            return Ok(());
        }
        let targets = batch.targets.iter().filter(|&&target| target != NO_TARGET);
        let largest = batch.inputs.iter().chain(targets).copied().max().unwrap_or(0);
        Err(Error::Invalid(format!("the token id {largest} is outside the vocabulary of {size} words")))
    }

    fn find(&self, name: &str) -> Result<(WeightsId, Field)> {
        let found = self.network.weights.iter().enumerate().find_map(|(id, weights)| {
            weights.fields().find(|&field| weights.tensor_name(field) == name).map(|field| (id, field))
        });
        found.ok_or_else(|| Error::Invalid(format!("the model has no parameter named {name:?}")))
    }
}

impl std::fmt::Debug for Engine {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Engine").field("device", &self.info).field("steps", &self.steps).finish_non_exhaustive()
    }
}
