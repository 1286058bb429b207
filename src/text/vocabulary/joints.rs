//! Text that another program has cut into pieces, such as `mar@@ ket`, has the size of its joined words.

use super::Vocabulary;
use crate::text::size::TextSize;
use crate::text::tokenizer::Unit;

/// How the pieces show where words begin.
#[derive(Clone, Copy)]
enum Marking {
    /// `mar@@ ket`
    GoesOn,
    /// `mar ##ket`
    Continues,
    /// `▁mar ket`
    Starts,
}

#[derive(Clone)]
pub(super) struct Joints {
    marking: Marking,
    by_id: Vec<TextSize>,
}

impl Marking {
    fn is_on(self, piece: &str) -> bool {
        match self {
            Marking::GoesOn => piece.len() > 2 && piece.ends_with("@@"),
            Marking::Continues => piece.len() > 2 && piece.starts_with("##"),
            Marking::Starts => piece.starts_with('▁'),
        }
    }

    /// What joining takes off the text for `piece`: its mark, and a space within a word.
    fn joint(self, piece: &str) -> TextSize {
        match (self, self.is_on(piece)) {
            (Marking::GoesOn | Marking::Continues, true) => TextSize { bytes: 3, words: 1 },
            (Marking::GoesOn | Marking::Continues, false) => TextSize::default(),
            (Marking::Starts, true) => TextSize { bytes: '▁'.len_utf8() as u64, words: 0 },
            (Marking::Starts, false) => TextSize { bytes: 1, words: 1 },
        }
    }
}

impl Vocabulary {
    /// It is `None` unless the words are such pieces. A few stray marks do not make them so.
    fn joints(&self) -> Option<&Joints> {
        const FEWEST_MARKED: usize = 50;
        let find = || {
            let sample = || self.table.words().take(1 << 12);
            let is_usual = |marking: &Marking| {
                FEWEST_MARKED * sample().filter(|word| marking.is_on(word)).count() >= sample().count()
            };
            let marking = [Marking::Starts, Marking::GoesOn, Marking::Continues].into_iter().find(is_usual)?;
            let joint = |(id, word)| if id > Self::UNK { marking.joint(word) } else { TextSize::default() };
            Some(Joints { marking, by_id: (0..).zip(self.table.words()).map(joint).collect() })
        };
        self.joints.get_or_init(|| (self.tokenizer.unit == Unit::Whitespace).then(find).flatten()).as_ref()
    }

    pub(crate) fn joint_of(&self, id: u32) -> TextSize {
        self.joints().map(|joints| joints.by_id[id as usize]).unwrap_or_default()
    }

    /// The same for a piece that the vocabulary may lack.
    pub(crate) fn joint_of_word(&self, piece: &str) -> TextSize {
        self.joints().map(|joints| joints.marking.joint(piece)).unwrap_or_default()
    }

    pub(super) fn take_off_joints(&self, ids: &[u32], size: &mut TextSize) {
        if let Some(joints) = self.joints() {
            ids.iter().for_each(|&id| *size -= joints.by_id[id as usize]);
        }
    }
}
