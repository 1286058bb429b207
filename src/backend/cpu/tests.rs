//! What the public interface cannot reach: other tiles, carried states, accumulation and profiles.

use std::ops::Range;

use super::row::Format;
use super::simd::{Isa, TileShape};
use super::*;
use crate::backend::profile::Pass;
use crate::backend::{Dropout, Optimizer, Step};
use crate::error::Error;
use crate::random::Rng;
use crate::tape::{Gate, Tape};

const WORDS: usize = 700;
const FORMATS: [Arithmetic; 4] = [Arithmetic::F32, Arithmetic::Bf16, Arithmetic::Int16, Arithmetic::Int8];
const TRAINING_FORMATS: [Arithmetic; 3] = [Arithmetic::F32, Arithmetic::Bf16, Arithmetic::Int16];
const LEARN: Learn = Learn { dropout: Dropout::OFF, loss_scale: 0.01, accumulate: false, update: None };
const UPDATE: Step = Step {
    optimizer: Optimizer::Nesterov,
    lr: 0.5,
    momentum: 0.9,
    betas: [0.9, 0.99],
    table_lr_scale: 1.0,
    clip: 0.1,
    weight_decay: 0.01,
    dropout: 0.0,
    seed: 1,
};

/// A network with every kind of fused operation, at widths that end inside a packet and sums that take several stretches.
fn network() -> Result<Network> {
    let mut tape = Tape::new(WORDS)?;
    let x = tape.embed("embedding", 21)?;
    let dropped = tape.dropout(x)?;
    let h = tape.conv("glu", dropped, 21, 4, Gate::Glu)?;
    let x = tape.residual(h, x, 0.7)?;
    let x = tape.conv("gtu", x, 270, 1, Gate::Gtu)?;
    let x = tape.conv("tanh", x, 19, 3, Gate::Tanh)?;
    let h = tape.lstm("lstm", x, 19)?;
    let x = tape.residual(h, x, 0.9)?;
    let x = tape.dropout(x)?;
    tape.adaptive_softmax("output", x, &[300, 400])
}

fn fields(cpu: &Cpu) -> Vec<(WeightsId, Field)> {
    let all = cpu.network.weights.iter().enumerate();
    all.flat_map(|(id, weights)| weights.fields().map(move |field| (id, field))).collect()
}

fn cpu_with(isa: Isa, format: Arithmetic, threads: usize) -> Cpu {
    randomized(Cpu::new(Arc::new(network().unwrap()), isa, format, threads).unwrap())
}

fn randomized(mut cpu: Cpu) -> Cpu {
    let mut rng = Rng::new(1);
    for (id, field) in fields(&cpu) {
        let values: Vec<f32> = (0..cpu.network.weights[id].len(field)).map(|_| rng.uniform() as f32 - 0.4).collect();
        cpu.write(Store::Values, id, field, &values).unwrap();
    }
    cpu
}

fn cpu() -> Cpu {
    cpu_with(Isa::available()[0], Arithmetic::F32, 2)
}

/// One segment for each range of positions in a fixed text.
fn batch(pieces: &[Range<usize>]) -> Batch {
    let word = |position: usize| (crate::random::mix(position as u64) % WORDS as u64) as u32;
    let mut batch = Batch::new();
    for piece in pieces {
        let words: Vec<u32> = (piece.start..=piece.end).map(word).collect();
        batch.push_at(piece.start as u64, &words[..piece.len()], &words[1..]);
    }
    batch
}

fn read_all(cpu: &mut Cpu, store: Store) -> Vec<f32> {
    fields(cpu).into_iter().flat_map(|(id, field)| cpu.read(store, id, field).unwrap()).collect()
}

#[test]
fn gradients_match_finite_differences() {
    let mut cpu = cpu();
    let batch = batch(&[0..30, 30..31, 31..50]);
    let learn = Learn { dropout: Dropout::new(0.2, 1, 0), ..LEARN };
    for (id, field) in fields(&cpu).into_iter().filter(|&(_, field)| field != Field::Gain) {
        cpu.learn(&batch, &mut [], &learn).unwrap();
        let values = cpu.read(Store::Values, id, field).unwrap();
        let mut gradient = cpu.read(Store::Gradients, id, field).unwrap();
        if field == Field::Matrix && cpu.network.weights[id].normalized {
            let gains = cpu.read(Store::Values, id, Field::Gain).unwrap();
            cpu.network.weights[id].backpropagate_norm(&values, &gains, &mut gradient);
        }
        let norm = gradient.iter().map(|slope| slope * slope).sum::<f32>().sqrt();
        let [above, below, _] = [0.02, -0.02, 0.0].map(|distance| {
            let moved: Vec<f32> = values.iter().zip(&gradient).map(|(x, slope)| x + distance * slope / norm).collect();
            cpu.write(Store::Values, id, field, &moved).unwrap();
            cpu.learn(&batch, &mut [], &learn).unwrap().loss
        });
        let slope = ((above - below) / 0.04) as f32;
        assert!((slope / norm - 1.0).abs() < 0.01, "weights {id}, {field:?}: {slope} against {norm}");
    }
}

#[test]
fn no_tile_shape_or_thread_count_changes_a_bit() {
    let learn = Learn { dropout: Dropout::new(0.2, 1, 0), update: Some(UPDATE), ..LEARN };
    let outcome = |format, tile, threads| {
        let mut isa = Isa::available()[0];
        isa.tile = tile;
        let mut cpu = cpu_with(isa, format, threads);
        for pieces in [[0..1000, 1000..1101], [0..1, 5..7]] {
            assert!(cpu.learn(&batch(&pieces), &mut [], &learn).unwrap().applied);
        }
        read_all(&mut cpu, Store::Values)
    };
    let own = Isa::available()[0].tile;
    let others = [
        (own, 7),
        (TileShape { depth: 48, ..own }, 1),
        (TileShape { rows: own.rows - 1, ..own }, 3),
        (TileShape::PLAIN, 2),
    ];
    for format in TRAINING_FORMATS {
        let expected = outcome(format, own, 1);
        for (tile, threads) in others {
            assert!(outcome(format, tile, threads) == expected, "{format:?}, {tile:?} on {threads} threads");
        }
    }
}

#[test]
fn states_continue_a_sequence_and_give_its_next_word() {
    for format in FORMATS {
        let mut cpu = cpu_with(Isa::available()[0], format, 2);
        let whole = [0..12, 50..62].map(|piece| cpu.run(&batch(&[piece]), &mut [], None).unwrap());
        let mut states = [None, None];
        for piece in [0..1, 1..3, 3..4, 4..11, 11..12] {
            let batch = batch(&[piece.clone(), piece.start + 50..piece.end + 50]);
            let logprobs = cpu.run(&batch, &mut states, None).unwrap();
            assert_eq!(logprobs, [&whole[0][piece.clone()], &whole[1][piece.clone()]].concat());

            let state = [states[0].clone().unwrap()];
            let word = batch.targets[piece.len() - 1];
            let softmax = cpu.network.softmax.clone();
            let head = cpu.cluster_logprobs(&state, None).unwrap();
            let next = match softmax.tail_of(word) {
                None => head[word as usize],
                Some(tail) => {
                    let words = cpu.cluster_logprobs(&state, Some(tail)).unwrap();
                    head[softmax.head_words + tail] + words[word as usize - softmax.tails[tail].ids.start]
                }
            };
            assert_eq!(next, whole[0][piece.end - 1]);
        }
    }
}

#[test]
fn a_state_from_any_precision_continues_in_all() {
    let mut cpus = FORMATS.map(|format| cpu_with(Isa::available()[0], format, 1));
    let prefix = batch(&[0..9, 20..22]);
    let rest = batch(&[9..14, 22..27]);
    for maker in 0..FORMATS.len() {
        let mut states = [None, None];
        cpus[maker].run(&prefix, &mut states, None).unwrap();
        let exported = states.each_ref().map(|state| cpus[maker].export_state(state.as_ref().unwrap()).unwrap());
        let expected = cpus[maker].run(&rest, &mut states, None).unwrap();
        for (reader, cpu) in cpus.iter_mut().enumerate() {
            let mut states = exported.each_ref().map(|bytes| Some(cpu.import_state(bytes).unwrap()));
            let tolerance = if reader == maker { 0.0 } else { 0.15 };
            for (actual, expected) in cpu.run(&rest, &mut states, None).unwrap().into_iter().zip(&expected) {
                assert!((actual - expected).abs() <= tolerance, "from {maker} to {reader}: {actual}, not {expected}");
            }
        }
    }
}

/// The embedding's gradient is not compared, since none flows into a state.
#[test]
fn a_weight_gradient_counts_carried_inputs_and_no_other_sequence() {
    let mut tape = Tape::new(WORDS).unwrap();
    let x = tape.embed("embedding", 21).unwrap();
    let x = tape.conv("glu", x, 21, 5, Gate::Glu).unwrap();
    let network = Arc::new(tape.softmax("output", x).unwrap());
    // The pieces have 1 to 7 tokens, and fill more than one chunk.
    let sequences: Vec<_> = (0..330).map(|index| index * 20..index * 20 + 4 + index % 7).collect();
    let (heads, tails): (Vec<_>, Vec<_>) =
        sequences.iter().map(|rows| (rows.start..rows.start + 3, rows.start + 3..rows.end)).unzip();
    // Integers are rounded differently when other tokens share their scales.
    for (format, tolerance) in TRAINING_FORMATS.into_iter().zip([1e-6, 1e-6, 1e-3]) {
        let mut cpu = randomized(Cpu::new(network.clone(), Isa::available()[0], format, 2).unwrap());
        cpu.learn(&batch(&sequences), &mut [], &LEARN).unwrap();
        let expected = cpu.read(Store::Gradients, 1, Field::Matrix).unwrap();
        let mut states = vec![None; sequences.len()];
        cpu.learn(&batch(&heads), &mut states, &LEARN).unwrap();
        cpu.learn(&batch(&tails), &mut states, &Learn { accumulate: true, ..LEARN }).unwrap();
        for (actual, expected) in cpu.read(Store::Gradients, 1, Field::Matrix).unwrap().into_iter().zip(expected) {
            assert!((actual - expected).abs() < tolerance, "{format:?}: {actual} against {expected}");
        }
    }
}

#[test]
fn accumulated_passes_equal_one_batch() {
    let mut cpu = cpu();
    cpu.learn(&batch(&[0..20, 20..40, 40..41, 41..42]), &mut [], &LEARN).unwrap();
    let expected = read_all(&mut cpu, Store::Gradients);
    cpu.learn(&batch(&[40..41, 41..42]), &mut [], &LEARN).unwrap();
    cpu.learn(&batch(&[0..20, 20..40]), &mut [], &Learn { accumulate: true, ..LEARN }).unwrap();
    for (actual, expected) in read_all(&mut cpu, Store::Gradients).into_iter().zip(expected) {
        assert!((actual - expected).abs() < 1e-6, "{actual} against {expected}");
    }
}

#[test]
fn chunks_of_tokens_and_of_logits_add_up() {
    // A head of 300 words is chunked at about 3,500 rows, and a weight gradient at 1,024.
    let mut cpu = cpu();
    let pieces = [0..950, 950..1900, 1900..2850, 2850..3800];
    let learn = Learn { loss_scale: 1.0 / 3800.0, ..LEARN };
    let whole = cpu.learn(&batch(&pieces), &mut [], &learn).unwrap().loss;
    let expected = read_all(&mut cpu, Store::Gradients);
    let mut loss = 0.0;
    for (index, piece) in pieces.into_iter().enumerate() {
        loss = cpu.learn(&batch(&[piece]), &mut [], &Learn { accumulate: index > 0, ..learn }).unwrap().loss;
    }
    assert!((loss - whole).abs() < 1e-9, "{loss} against {whole}");
    for (actual, expected) in read_all(&mut cpu, Store::Gradients).into_iter().zip(expected) {
        assert!((actual - expected).abs() < 1e-7 + 1e-4 * expected.abs(), "{actual} against {expected}");
    }
}

#[test]
fn momentum_never_becomes_subnormal() {
    let mut cpu = cpu();
    let learn = Learn { update: Some(Step { momentum: 0.5, ..UPDATE }), ..LEARN };
    let tiny = vec![f32::MIN_POSITIVE; cpu.network.weights[0].len(Field::Matrix)];
    cpu.write(Store::Momentum, 0, Field::Matrix, &tiny).unwrap();
    assert!(cpu.learn(&batch(&[0..2, 2..4]), &mut [], &learn).unwrap().applied);
    assert!(!read_all(&mut cpu, Store::Momentum).into_iter().any(f32::is_subnormal));
}

#[test]
fn memory_settles_and_scoring_takes_no_gradients() {
    let mut cpu = cpu();
    let batch = batch(&[0..40, 40..50]);
    cpu.run(&batch, &mut [], None).unwrap();
    assert!(
        cpu.parameter_sets
            .iter()
            .all(|parameters| parameters.store(Store::Gradients).or(parameters.store(Store::Momentum)).is_none())
    );
    let peaks = [(); 6].map(|()| {
        cpu.learn(&batch, &mut [], &Learn { update: Some(UPDATE), ..LEARN }).unwrap();
        cpu.peak_bytes()
    });
    assert_eq!(peaks[2], peaks[5]);
    assert!(matches!(cpu.arena.matrix(1 << 30, 1 << 25, Format::F32), Err(Error::Device(_))));
}

#[test]
fn a_profile_counts_each_product_once() {
    let times = cpu().profile(&batch(&[0..40, 40..50]), Some(&LEARN)).unwrap();
    let glu: Vec<_> =
        times.iter().filter(|time| time.layer == "glu").map(|time| (time.pass, time.work.flops)).collect();
    assert_eq!(glu, [Pass::Forward, Pass::Wgrad, Pass::Dgrad].map(|pass| (pass, 2 * 50 * 42 * 4 * 21)));
    assert!(times.iter().all(|time| time.work.flops <= time.work.issued_flops && time.work.bytes > 0));
}

#[test]
fn a_transposed_matrix_lands_in_row_order() {
    // The last shape takes several bands.
    for (inputs, width, taps) in [(1, 4, 1), (16, 8, 2), (21, 19, 3), (1001, 150, 5)] {
        let mut tape = Tape::new(WORDS).unwrap();
        let x = tape.embed("embedding", inputs).unwrap();
        let x = tape.conv("glu", x, width, taps, Gate::Glu).unwrap();
        let network = Arc::new(tape.adaptive_softmax("output", x, &[300]).unwrap());
        let id = network.weights.iter().position(|weights| weights.name == "glu").unwrap();
        let outputs = 2 * width;
        let row_len = taps * inputs;
        let matrix: Vec<f32> = (0..outputs * row_len).map(|index| index as f32).collect();
        let expected: Vec<f32> = (0..matrix.len()).map(|at| matrix[at % row_len * outputs + at / row_len]).collect();
        for isa in Isa::available() {
            let mut cpu = Cpu::new(network.clone(), isa, Arithmetic::F32, 2).unwrap();
            cpu.write_transposed(Store::Values, id, &matrix, outputs).unwrap();
            assert!(cpu.read(Store::Values, id, Field::Matrix).unwrap() == expected, "{row_len} × {outputs}");
        }
    }
}
