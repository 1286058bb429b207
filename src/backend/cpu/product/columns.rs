//! Makes panels for the sums of gradients, whose terms are whole rows: tokens, or a matrix's outputs.

use std::ops::Range;

use super::arithmetic::Arithmetic;
use super::encode::encode_panel;
use super::toom_cook::{MAX_POINTS, Mix};
use crate::backend::cpu::memory::span;
use crate::backend::cpu::row::{Format, Row};
use crate::backend::cpu::simd::{Isa, LANES, Packet, Vector, prefetch, vectorized};

/// The most packets of the rows that are encoded at once. Taking many reads long pieces of the rows.
pub const MOST_PANELS: usize = 16;
/// Going down the rows, a load asks for the row that is this many terms on.
const TERMS_AHEAD: usize = 4;
/// Going across them, it asks for the cache line that is this many words on.
const WORDS_AHEAD: usize = 2 * LANES;

/// The terms of one stretch. Each is what `mix` makes of a few consecutive `sources`.
#[derive(Clone, Copy)]
pub struct Terms<'a> {
    pub sources: &'a [&'a [f32]],
    pub format: Format,
    /// Each term's first source. Those past `count` are only prefetched.
    pub starts: &'a [usize],
    pub count: usize,
    pub mix: &'a Mix,
    /// A factor for each term, if they have any. Rows in bf16 have none, and are never mixed.
    pub scales: Option<&'a [f32]>,
}

impl Terms<'_> {
    /// Encodes some `packets` of the channels. `panels` has a stretch for each of them, for each of the mix's outputs.
    pub fn encode<'p>(
        &self,
        isa: &Isa,
        arithmetic: Arithmetic,
        packets: Range<usize>,
        mixed: &mut [Packet],
        mut panels: impl Iterator<Item = &'p mut [Packet]>,
    ) {
        let stride = mixed_stride(self.count);
        let mut encode = |mixed: &[Packet], count: usize| {
            for (terms, panel) in mixed.chunks(stride).take(count).zip(&mut panels) {
                encode_panel(isa, arithmetic, &terms[..self.count], panel);
            }
        };
        if self.mix.inputs > 1 {
            for packet in packets {
                mix(isa, self, packet, mixed);
                encode(mixed, self.mix.outputs);
            }
        } else if arithmetic.is_scaled() {
            for first in packets.clone().step_by(MAX_POINTS) {
                let count = MAX_POINTS.min(packets.end - first);
                self.deal(isa, Format::F32, span(first, count), mixed.chunks_mut(stride));
                encode(mixed, count);
            }
        } else {
            self.deal(isa, arithmetic.storage(), packets, panels);
        }
    }

    fn deal<'p>(
        &self,
        isa: &Isa,
        format: Format,
        packets: Range<usize>,
        panels: impl Iterator<Item = &'p mut [Packet]>,
    ) {
        let mut panels = panels.take(packets.len());
        let mut all: [&mut [Packet]; MOST_PANELS] = std::array::from_fn(|_| panels.next().unwrap_or_default());
        deal_out(isa, self, format, packets.start, &mut all[..packets.len()]);
    }

    #[inline(always)]
    fn scale<V: Vector>(&self, term: usize) -> V {
        match self.scales {
            Some(scales) => V::splat(scales[term]),
            None => V::splat(1.0),
        }
    }

    /// The `words` of an unmixed term, as far as its row has them.
    #[inline(always)]
    fn words(&self, term: usize, words: &Range<usize>) -> &[f32] {
        if let Some(&later) = self.starts.get(term + TERMS_AHEAD) {
            for word in words.clone().step_by(LANES) {
                prefetch(self.sources[later].as_ptr().wrapping_add(word).cast());
            }
        }
        &self.sources[self.starts[term]][words.start..]
    }
}

/// The distance between a mix's outputs. The extra packet keeps them out of each other's cache sets.
pub const fn mixed_stride(terms: usize) -> usize {
    terms + 1
}

vectorized! {
    fn mix<V>(terms: &Terms, packet: usize, mixed: &mut [Packet]) {
        let first = packet * LANES;
        let stride = mixed_stride(terms.count);
        for (term, &start) in terms.starts[..terms.count].iter().enumerate() {
            let rows = &terms.sources[start..][..terms.mix.inputs];
            for row in rows {
                prefetch(row.as_ptr().wrapping_add(first + WORDS_AHEAD).cast());
            }
            terms.mix.apply(rows, first, terms.scale::<V>(term), &mut mixed[term..], stride);
        }
    }

    /// Fills `panels` of floats in `format`, a row at a time, with the packets from `first` on.
    fn deal_out<V>(terms: &Terms, format: Format, first: usize, panels: &mut [&mut [Packet]]) {
        let words = terms.format.words(first..first + panels.len());
        let steps = format.packed(terms.count);
        for step in 0..steps {
            let term = step * format.per_word();
            let low = terms.words(term, &words);
            let low_scale = terms.scale::<V>(term);
            if format == Format::F32 {
                for (packet, panel) in panels.iter_mut().enumerate() {
                    panel[step] = (V::load_start(&low[packet * LANES..]) * low_scale).packet();
                }
                continue;
            }
            // An odd last term is paired with itself, and that half is cleared below.
            let other = (term + 1).min(terms.count - 1);
            let high = terms.words(other, &words);
            let high_scale = terms.scale::<V>(other);
            for (packet, panel) in panels.iter_mut().enumerate() {
                let (low, high) = match terms.format {
                    Format::F32 => (
                        (V::load_start(&low[packet * LANES..]) * low_scale).narrow(),
                        (V::load_start(&high[packet * LANES..]) * high_scale).narrow(),
                    ),
                    Format::Bf16 => (
                        Row { words: low, format }.half_packet(packet),
                        Row { words: high, format }.half_packet(packet),
                    ),
                };
                panel[step] = V::pairs(low, high).packet();
            }
        }
        for panel in panels {
            if steps * format.per_word() > terms.count {
                panel[steps - 1] = V::load(&panel[steps - 1]).join_low_bits(V::splat(0.0)).packet();
            }
            panel[steps..].fill([0.0; LANES]);
        }
    }
}
