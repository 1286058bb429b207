//! Scores for a speech decoder, which asks about one word after one hypothesis at a time.
//!
//! Most hypotheses are pruned before anything is asked about them, so a new one *waits*, and costs nothing until then.
//! Reading the weights for one position takes about as long as computing several. So when one is needed, those that
//! were made at about the same time and are likeliest to be needed next are computed with it.

use std::collections::VecDeque;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use foldhash::HashMap;

use super::State;
use crate::backend::are_finite;
use crate::data::Vocabulary;
use crate::error::{Error, Result};
use crate::model::Model;
use crate::text::LookAhead;

/// The most hypotheses that are computed together.
const BATCH: usize = 8;
/// The most waiting hypotheses that are remembered as company for the next batch.
const MOST_WAITING: usize = 256;
/// The hypotheses that were computed last keep their scores, up to this many and this many bytes.
const MOST_CACHED: usize = 1024;
const CACHE_BYTES: usize = 64 << 20;

/// Scores words for a decoder, whether the model's tokens are words, subwords or characters. Its memory is bounded,
/// apart from the [`Prefix`]es that the decoder keeps.
///
/// ```
#[doc = include_str!("example_model.rs.in")]
/// let model = std::sync::Arc::new(model);
/// let mut scorer = gcnn::WordScorer::new(model.clone())?;
/// let (first, prefix) = scorer.word(&scorer.start(), "the")?;
/// let (second, prefix) = scorer.word(&prefix, "zyzzyva")?;
/// let total = first + second + scorer.end(&prefix)?;
/// let whole = model.score(["the zyzzyva"], &Default::default())?[0].logprob();
/// assert!((f64::from(total) - whole).abs() < 0.1);
/// # Ok::<(), gcnn::Error>(())
/// ```
pub struct WordScorer {
    model: Arc<Model>,
    look_ahead: LookAhead,
    start: Prefix,
    waiting: VecDeque<Weak<Node>>,
    /// The hypotheses that have scores, oldest first, and the size of those.
    cached: VecDeque<Arc<Node>>,
    cached_bytes: usize,
}

/// The words of a hypothesis so far. It never changes, and a clone shares its memory.
#[derive(Clone)]
pub struct Prefix(Arc<Node>);

struct Node {
    starts_line: bool,
    /// The log-probability of its last token, by which it is chosen for a batch.
    promise: f32,
    links: Mutex<Links>,
}

struct Links {
    /// While it waits, this is its parent's state.
    state: State,
    /// The token that `state` has yet to read.
    unread: Option<u32>,
    /// Hypotheses with the same tokens are one node. All unknown words are one token, so that is often.
    children: HashMap<u32, Weak<Node>>,
    /// The log-softmax of the head (`None`) and of each tail that has been asked about.
    clusters: Vec<(Option<usize>, Vec<f32>)>,
}

impl Node {
    fn new(state: State, unread: Option<u32>, promise: f32) -> Arc<Node> {
        let links = Links { state, unread, children: HashMap::default(), clusters: Vec::new() };
        Arc::new(Node { starts_line: unread.is_none(), promise, links: Mutex::new(links) })
    }

    fn links(&self) -> MutexGuard<'_, Links> {
        self.links.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn waits(&self) -> bool {
        self.links().unread.is_some()
    }

    fn cached_logprob(&self, cluster: Option<usize>, entry: usize) -> Option<f32> {
        self.links().clusters.iter().find(|(own, _)| *own == cluster).map(|(_, logprobs)| logprobs[entry])
    }
}

impl WordScorer {
    /// A scorer with nothing cached.
    pub fn new(model: Arc<Model>) -> Result<WordScorer> {
        Ok(WordScorer {
            look_ahead: LookAhead::new(model.vocabulary().clone()),
            start: Prefix(Node::new(model.start()?, None, 0.0)),
            model,
            waiting: VecDeque::new(),
            cached: VecDeque::new(),
            cached_bytes: 0,
        })
    }

    /// The start of a sentence.
    pub fn start(&self) -> Prefix {
        self.start.clone()
    }

    /// Returns the natural-log probability that `word` follows `prefix`, with its spelling if it is unknown, and the
    /// prefix that has it too. An empty word changes nothing.
    pub fn word(&mut self, prefix: &Prefix, word: &str) -> Result<(f32, Prefix)> {
        let mut node = prefix.0.clone();
        self.model.carried(&node.links().state)?;
        let mut logprob = 0.0;
        for word in word.split_whitespace() {
            let vocabulary = self.model.vocabulary();
            let text = if node.starts_line { word.to_owned() } else { format!(" {word}") };
            let mut ids = Vec::new();
            vocabulary.encode_text(&text, node.starts_line, &mut ids, |_, unknown| {
                logprob += vocabulary.spelling_logprob(unknown);
            });
            for id in ids {
                let of_token = self.token_logprob(&node, id)?;
                logprob += of_token;
                node = self.child(&node, id, of_token);
            }
        }
        Ok((logprob, Prefix(node)))
    }

    /// The natural-log probability that the sentence ends after `prefix`.
    pub fn end(&mut self, prefix: &Prefix) -> Result<f32> {
        self.model.carried(&prefix.0.links().state)?;
        self.token_logprob(&prefix.0, Vocabulary::EOS)
    }

    /// A guess at the natural-log probability of a word that starts with `letters`, from how frequent such words are and
    /// how an unknown one would be spelled. A decoder charges it until [`WordScorer::word`] takes its place.
    pub fn unfinished(&self, letters: &str) -> f32 {
        self.look_ahead.logprob(letters)
    }

    fn token_logprob(&mut self, node: &Arc<Node>, id: u32) -> Result<f32> {
        let network = self.model.network();
        let softmax = &network.softmax;
        let Some(tail) = softmax.tail_of(id) else { return self.entry_logprob(node, None, id as usize) };
        let of_class = self.entry_logprob(node, None, softmax.head_words + tail)?;
        Ok(of_class + self.entry_logprob(node, Some(tail), id as usize - softmax.tails[tail].ids.start)?)
    }

    fn entry_logprob(&mut self, node: &Arc<Node>, cluster: Option<usize>, entry: usize) -> Result<f32> {
        if let Some(logprob) = node.cached_logprob(cluster, entry) {
            return Ok(logprob);
        }
        let mut batch = vec![node.clone()];
        if node.waits() {
            batch.extend(self.company_for(node));
            self.advance(&batch)?;
        }
        let states = batch.iter().map(|node| self.model.carried(&node.links().state).cloned());
        let states = states.collect::<Result<Vec<_>>>()?;
        let logprobs = self.model.lock().cluster_logprobs(&states, cluster)?;
        if !are_finite(&logprobs) {
            return Err(Error::NotFinite);
        }
        let entries = logprobs.len() / batch.len();
        for (node, row) in batch.into_iter().zip(logprobs.chunks(entries)) {
            self.cache(node, cluster, row);
        }
        Ok(logprobs[entry])
    }

    /// Takes the most promising of the others that wait.
    fn company_for(&mut self, needed: &Arc<Node>) -> Vec<Arc<Node>> {
        self.waiting.retain(|node| node.upgrade().is_some_and(|node| node.waits()));
        let place = self.waiting.iter().position(|node| node.as_ptr() == Arc::as_ptr(needed));
        let Some(place) = place else { return Vec::new() };
        // A decoder goes through its beam from the best hypothesis down, so those that it made next are asked for next.
        let mut near: Vec<_> = self.waiting.iter().skip(place + 1).take(4 * BATCH).filter_map(Weak::upgrade).collect();
        near.sort_by(|a, b| b.promise.total_cmp(&a.promise));
        near.truncate(BATCH - 1);
        near
    }

    /// Has each of these nodes that waits read its token.
    fn advance(&self, nodes: &[Arc<Node>]) -> Result<()> {
        let step = |node| {
            let links = Node::links(node);
            Some((node, links.state.clone(), links.unread?))
        };
        let steps: Vec<(&Node, State, u32)> = nodes.iter().map(Arc::as_ref).filter_map(step).collect();
        let states = self.model.advance(steps.iter().map(|(_, state, token)| (state, *token)))?;
        for ((node, ..), state) in steps.iter().zip(states) {
            let mut links = node.links();
            links.state = state;
            links.unread = None;
        }
        Ok(())
    }

    fn cache(&mut self, node: Arc<Node>, cluster: Option<usize>, logprobs: &[f32]) {
        let is_new = node.links().clusters.is_empty();
        node.links().clusters.push((cluster, logprobs.to_vec()));
        self.cached_bytes += size_of_val(logprobs);
        if is_new {
            self.cached.push_back(node);
        }
        while self.cached_bytes > CACHE_BYTES || self.cached.len() > MOST_CACHED {
            let Some(oldest) = self.cached.pop_front() else { break };
            let mut links = oldest.links();
            let freed: usize = links.clusters.drain(..).map(|(_, logprobs)| size_of_val(&logprobs[..])).sum();
            self.cached_bytes = self.cached_bytes.saturating_sub(freed);
            links.children.retain(|_, child| child.strong_count() > 0);
        }
    }

    /// `parent` has read its own token, and gives this one `logprob`.
    fn child(&mut self, parent: &Node, id: u32, logprob: f32) -> Arc<Node> {
        let mut links = parent.links();
        if let Some(child) = links.children.get(&id).and_then(Weak::upgrade) {
            return child;
        }
        let child = Node::new(links.state.clone(), Some(id), logprob);
        links.children.insert(id, Arc::downgrade(&child));
        if self.waiting.len() == MOST_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back(Arc::downgrade(&child));
        child
    }
}

impl fmt::Debug for WordScorer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WordScorer").field("model", &self.model).finish_non_exhaustive()
    }
}

impl fmt::Debug for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Prefix").finish_non_exhaustive()
    }
}
