//! One matrix with its gains and biases: their values, gradients and optimiser's state in row order, and the packed copies.
//!
//! Weights that were loaded are *frozen*: their values stay in the model's copy of its file, and are packed from
//! there. They thaw when they are first changed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::cores::Cores;
use super::memory::{Memory, Meter, span};
use super::product::gemm::Panels;
use super::product::packed::{Direction, Packed, Source, output_packets, outputs_in};
use super::product::toom_cook::Algorithm;
use super::product::transpose::transpose_band;
use super::simd::{LANES, packets_for};
use crate::backend::{Store, StoredWeights};
use crate::error::Result;
use crate::tensor::{Field, Weights, transpose};

/// Threads that fill new memory take about a huge page each, and so share the page faults.
const PAGE_FLOATS: usize = 1 << 19;

/// A matrix, its gains and its biases, end to end.
pub(super) struct Fields {
    memory: Memory,
    /// The matrix, if it lies in a caller's memory and not in `memory`.
    borrowed_matrix: Option<Memory>,
    /// The values of the matrix that `memory` holds.
    matrix_len: usize,
    outputs: usize,
}

impl Fields {
    fn new(meter: &Arc<Meter>, weights: &Weights) -> Result<Fields> {
        Fields::around(None, meter, weights)
    }

    fn around(borrowed_matrix: Option<Memory>, meter: &Arc<Meter>, weights: &Weights) -> Result<Fields> {
        let matrix_len = if borrowed_matrix.is_some() { 0 } else { weights.len(Field::Matrix) };
        let memory = Memory::new(meter, packets_for(matrix_len + 2 * weights.outputs()))?;
        Ok(Fields { memory, borrowed_matrix, matrix_len, outputs: weights.outputs() })
    }

    /// A copy of what is `stored` of `weights`.
    fn read_from(stored: &dyn StoredWeights, cores: &Cores, meter: &Arc<Meter>, weights: &Weights) -> Result<Fields> {
        let mut fields = Fields::new(meter, weights)?;
        for field in weights.fields() {
            let values = stored.tensor(&weights.tensor_name(field));
            if weights.is_transposed_in_files(field) {
                fields.write_transposed(cores, values);
            } else {
                fields.write(cores, field, values);
            }
        }
        Ok(fields)
    }

    fn locate(&self, field: Field, range: Range<usize>) -> (&Memory, Range<usize>) {
        let (memory, start) = match field {
            Field::Matrix => (self.borrowed_matrix.as_ref().unwrap_or(&self.memory), 0),
            Field::Gain => (&self.memory, self.matrix_len),
            Field::Bias => (&self.memory, self.matrix_len + self.outputs),
        };
        (memory, span(start + range.start, range.len()))
    }

    pub fn part(&self, field: Field, range: Range<usize>) -> &[f32] {
        let (memory, range) = self.locate(field, range);
        memory.floats(range)
    }

    /// # Safety
    /// As for [`Memory::packets_mut`].
    #[expect(clippy::mut_from_ref)]
    pub unsafe fn part_mut(&self, field: Field, range: Range<usize>) -> &mut [f32] {
        let (memory, range) = self.locate(field, range);
        // SAFETY: the caller's promise.
        unsafe { memory.floats_mut(range) }
    }

    /// What packing reads of these values of `weights`.
    pub fn source<'a>(&'a self, weights: &'a Weights, outputs: Range<usize>) -> Source<'a> {
        let row_len = weights.row_len();
        Source {
            weights,
            first_output: outputs.start,
            matrix: self.part(Field::Matrix, outputs.start * row_len..outputs.end * row_len),
            gains: self.part(Field::Gain, outputs.clone()),
            biases: self.part(Field::Bias, outputs),
        }
    }

    pub fn write(&mut self, cores: &Cores, field: Field, new: &[f32]) {
        // SAFETY: `self` is borrowed exclusively.
        let target = unsafe { self.part_mut(field, 0..new.len()) };
        cores.pool.split_mut(target, PAGE_FLOATS, PAGE_FLOATS, &|page, target| {
            target.copy_from_slice(&new[span(page * PAGE_FLOATS, target.len())]);
        });
    }

    /// Transposes straight into place: the page faults of a copy in between would cost more than the transposition.
    pub fn write_transposed(&mut self, cores: &Cores, new: &[f32]) {
        let row_len = self.matrix_len / self.outputs;
        let band = (PAGE_FLOATS / row_len).max(1).next_multiple_of(LANES);
        // SAFETY: `self` is borrowed exclusively.
        let target = unsafe { self.part_mut(Field::Matrix, 0..self.matrix_len) };
        cores.pool.split_mut(target, band * row_len, band * row_len, &|index, rows| {
            transpose_band(&cores.isa, new, self.outputs, index * band, rows);
        });
    }
}

/// The packed copies for one algorithm.
#[derive(Default)]
struct Copies {
    forward: Option<Packed>,
    backward: Option<Packed>,
}

/// Everything that the backend holds for one [`Weights`].
pub(super) struct ParameterSet {
    pub weights: Weights,
    frozen: Option<Arc<dyn StoredWeights>>,
    values: Option<Fields>,
    gradients: Option<Fields>,
    momentum: Option<Fields>,
    squares: Option<Fields>,
    /// Where the gradient is sparse, whether each packet of its rows may have a gradient other than zero.
    has_gradient: Vec<AtomicBool>,
    /// The algorithm of the pass that was last prepared.
    pub algorithm: Algorithm,
    /// The direct algorithm's, and then Toom-Cook's.
    copies: [Copies; 2],
}

impl ParameterSet {
    pub fn new(weights: &Weights) -> ParameterSet {
        let sparse_packets = if weights.has_sparse_gradient { output_packets(weights) } else { 0 };
        ParameterSet {
            weights: weights.clone(),
            frozen: None,
            values: None,
            gradients: None,
            momentum: None,
            squares: None,
            has_gradient: (0..sparse_packets).map(|_| AtomicBool::new(false)).collect(),
            algorithm: Algorithm::direct(weights),
            copies: Default::default(),
        }
    }

    /// Weights whose values are those that are `stored`.
    pub fn frozen(weights: &Weights, stored: &Arc<dyn StoredWeights>) -> ParameterSet {
        ParameterSet { frozen: Some(stored.clone()), ..ParameterSet::new(weights) }
    }

    /// Packs a caller's values, which are not kept, for one `direction` of this set's algorithm.
    pub fn pack(&mut self, cores: &Cores, meter: &Arc<Meter>, source: Source, direction: Direction) -> Result<()> {
        let copy = Packed::new(cores, meter, &self.weights, self.algorithm, direction)?;
        let Copies { forward, backward } = &mut self.copies[self.copies_index()];
        match direction {
            Direction::Forward => forward.insert(copy).pack_forward(cores, source),
            Direction::Backward => backward.insert(copy).pack_backward(cores, source, forward.as_ref()),
        }
        Ok(())
    }

    /// Has the matrix's gradient written to a caller's memory.
    pub fn borrow_gradient(&mut self, meter: &Arc<Meter>, matrix: Memory) -> Result<()> {
        self.gradients = Some(Fields::around(Some(matrix), meter, &self.weights)?);
        Ok(())
    }

    pub fn input_packets(&self) -> usize {
        packets_for(self.weights.inputs)
    }

    pub fn output_packets(&self) -> usize {
        output_packets(&self.weights)
    }

    pub fn outputs_in(&self, packet: usize) -> Range<usize> {
        outputs_in(&self.weights, packet)
    }

    /// `None` until the store is first used.
    pub fn store(&self, store: Store) -> Option<&Fields> {
        match store {
            Store::Values => self.values.as_ref(),
            Store::Gradients => self.gradients.as_ref(),
            Store::Momentum => self.momentum.as_ref(),
            Store::Squares => self.squares.as_ref(),
        }
    }

    /// Allocates `store` on first use, and thaws frozen values.
    pub fn reserve(&mut self, cores: &Cores, meter: &Arc<Meter>, store: Store) -> Result<&mut Fields> {
        if let (Store::Values, Some(stored)) = (store, &self.frozen) {
            self.values = Some(Fields::read_from(stored.as_ref(), cores, meter, &self.weights)?);
            self.frozen = None;
        }
        let slot = match store {
            Store::Values => &mut self.values,
            Store::Gradients => &mut self.gradients,
            Store::Momentum => &mut self.momentum,
            Store::Squares => &mut self.squares,
        };
        Ok(match slot {
            Some(fields) => fields,
            None => slot.insert(Fields::new(meter, &self.weights)?),
        })
    }

    pub fn values(&self) -> &Fields {
        self.values.as_ref().expect("values are reserved before learning")
    }

    pub fn gradients(&self) -> &Fields {
        self.gradients.as_ref().expect("gradients are reserved before learning")
    }

    pub fn momentum(&self) -> &Fields {
        self.momentum.as_ref().expect("momentum is reserved before an update")
    }

    pub fn squares(&self) -> &Fields {
        self.squares.as_ref().expect("squares are reserved before AdamW's update")
    }

    /// The matrix of an embedding, frozen or not.
    pub fn table(&self) -> &[f32] {
        match &self.frozen {
            Some(stored) => stored.tensor(&self.weights.tensor_name(Field::Matrix)),
            None => self.values().part(Field::Matrix, 0..self.weights.len(Field::Matrix)),
        }
    }

    /// Whether a packet of rows may have a gradient. Few of a large embedding's do, and the others need not be read.
    pub fn has_gradient(&self, packet: usize) -> bool {
        self.has_gradient.get(packet).is_none_or(|flag| flag.load(Relaxed))
    }

    pub fn set_has_gradient(&self, packet: usize, has_gradient: bool) {
        if let Some(flag) = self.has_gradient.get(packet) {
            flag.store(has_gradient, Relaxed);
        }
    }

    /// A copy of a field in row order. It thaws nothing.
    pub fn read(&self, store: Store, field: Field) -> Vec<f32> {
        let len = self.weights.len(field);
        if let (Store::Values, Some(stored)) = (store, &self.frozen) {
            let values = stored.tensor(&self.weights.tensor_name(field));
            let is_transposed = self.weights.is_transposed_in_files(field);
            return if is_transposed { transpose(values, self.weights.outputs()) } else { values.to_vec() };
        }
        self.store(store).map_or_else(|| vec![0.0; len], |fields| fields.part(field, 0..len).to_vec())
    }

    /// A store that is about to be changed.
    pub fn overwritten(&mut self, cores: &Cores, meter: &Arc<Meter>, store: Store) -> Result<&mut Fields> {
        if store == Store::Values {
            self.outdate_copies();
        }
        self.reserve(cores, meter, store)
    }

    fn outdate_copies(&mut self) {
        for Copies { forward, backward } in &mut self.copies {
            for copy in forward.iter_mut().chain(backward) {
                copy.is_current = false;
            }
        }
    }

    fn copies_index(&self) -> usize {
        usize::from(self.algorithm.toom_cook().is_some())
    }

    /// The copy that the prepared pass multiplies with, unless the weights are only looked up.
    pub fn forward_copy(&self) -> Option<&Packed> {
        self.copies[self.copies_index()].forward.as_ref()
    }

    pub fn forward(&self) -> Panels<'_> {
        self.forward_copy().expect("a matrix is packed before it is used").panels()
    }

    pub fn backward(&self) -> Panels<'_> {
        self.copies[self.copies_index()].backward.as_ref().expect("a matrix is packed before it learns").panels()
    }

    /// Records an update, which has packed the forward copy again as it went.
    pub fn note_update(&mut self) {
        self.outdate_copies();
        if let Some(forward) = &mut self.copies[self.copies_index()].forward {
            forward.is_current = true;
        }
    }

    /// Brings the packed copies up to date, for scoring or for `learning` by an algorithm.
    pub fn prepare(&mut self, cores: &Cores, meter: &Arc<Meter>, learning: Option<Algorithm>) -> Result<()> {
        if learning.is_some() || self.frozen.is_none() {
            self.reserve(cores, meter, Store::Values)?;
        }
        if !self.weights.is_multiplied {
            return Ok(());
        }
        self.algorithm = learning.unwrap_or(Algorithm::direct(&self.weights));
        let index = self.copies_index();
        let ParameterSet { weights, frozen, values, algorithm, copies, .. } = self;
        let Copies { forward, backward } = &mut copies[index];
        let new_copy = |direction| Packed::new(cores, meter, weights, *algorithm, direction);
        let forward = match forward {
            Some(forward) => forward,
            None => forward.insert(new_copy(Direction::Forward)?),
        };
        let Some(values) = values else {
            let stored = frozen.as_deref().expect("values that are not held are frozen");
            return if forward.is_current { Ok(()) } else { pack_frozen(forward, stored, cores, meter, weights) };
        };
        let source = values.source(weights, 0..weights.outputs());
        if !forward.is_current {
            forward.pack_forward(cores, source);
        }
        if learning.is_some() {
            let backward = match backward {
                Some(backward) => backward,
                None => backward.insert(new_copy(Direction::Backward)?),
            };
            if !backward.is_current {
                backward.pack_backward(cores, source, Some(forward));
            }
        }
        Ok(())
    }
}

/// Packs straight from the file or, where that has the matrix on its side, through a copy that is freed at once.
fn pack_frozen(
    copy: &mut Packed,
    stored: &dyn StoredWeights,
    cores: &Cores,
    meter: &Arc<Meter>,
    weights: &Weights,
) -> Result<()> {
    if weights.is_transposed_in_files(Field::Matrix) {
        let values = Fields::read_from(stored, cores, meter, weights)?;
        copy.pack_forward(cores, values.source(weights, 0..weights.outputs()));
        return Ok(());
    }
    let tensor = |field| {
        let has_field = weights.fields().any(|own| own == field);
        if has_field { stored.tensor(&weights.tensor_name(field)) } else { &[] }
    };
    let [matrix, gains, biases] = [Field::Matrix, Field::Gain, Field::Bias].map(tensor);
    copy.pack_forward(cores, Source { weights, first_output: 0, matrix, gains, biases });
    Ok(())
}
