//! Walking a checkpoint's objects. No method recurses, so a cycle is harmless until a caller follows it for ever.

use crate::pickle::{Call, Id, Node};

/// An object in a checkpoint. Each accessor returns `None` for an object of another kind.
#[derive(Clone, Copy)]
pub(crate) struct Value<'a> {
    nodes: &'a [Node],
    id: Id,
}

impl<'a> Value<'a> {
    pub(super) fn new(nodes: &'a [Node], id: Id) -> Value<'a> {
        Value { nodes, id }
    }

    pub(super) fn node(self) -> &'a Node {
        &self.nodes[self.id]
    }

    pub(super) fn at(self, id: Id) -> Value<'a> {
        Value { id, ..self }
    }

    /// Whether this is Python's `None`.
    pub fn is_none(self) -> bool {
        matches!(self.node(), Node::None)
    }

    pub fn as_bool(self) -> Option<bool> {
        if let Node::Bool(flag) = self.node() { Some(*flag) } else { None }
    }

    /// An integer that fits `T`.
    pub fn as_int<T: TryFrom<i128>>(self) -> Option<T> {
        if let Node::Int(number) = self.node() { T::try_from(*number).ok() } else { None }
    }

    /// A float or an integer.
    pub fn as_f64(self) -> Option<f64> {
        match self.node() {
            Node::Float(number) => Some(*number),
            Node::Int(number) => Some(*number as f64),
            _ => None,
        }
    }

    pub fn as_str(self) -> Option<&'a str> {
        if let Node::Str(text) = self.node() { Some(text) } else { None }
    }

    /// The elements of a list or a tuple.
    pub fn as_list(self) -> Option<impl ExactSizeIterator<Item = Value<'a>>> {
        let Node::List(ids) = self.node() else { return None };
        Some(ids.iter().map(move |&id| self.at(id).without_omegaconf()))
    }

    /// What a dict, an `OrderedDict`, an `argparse.Namespace` or an OmegaConf mapping holds under `key`.
    pub fn get(self, key: &str) -> Option<Value<'a>> {
        // As in Python, the last entry of a key counts.
        let (_, value) = self.entries()?.filter(|(name, _)| *name == key).last()?;
        Some(value.without_omegaconf())
    }

    /// The entries of a mapping whose keys are strings, in order.
    pub(super) fn entries(self) -> Option<impl Iterator<Item = (&'a str, Value<'a>)>> {
        let (items, constructed_from) = match (self.node(), self.call()) {
            (Node::Dict(items), _) => (items, None),
            // Python 2 passes a list of pairs to the constructor, and Python 3 sets the items afterwards.
            (_, Some(("collections.OrderedDict", call))) => (&call.items, self.at(call.arguments).element(0)),
            (_, Some(("argparse.Namespace", call))) if let Node::Dict(items) = &self.nodes[call.state?] => {
                (items, None)
            }
            _ => return None,
        };
        let early = constructed_from.and_then(Value::as_list).into_iter().flatten();
        let early = early.filter_map(|pair| pair.element(0).zip(pair.element(1)));
        let late = items.chunks_exact(2).map(move |pair| (self.at(pair[0]), self.at(pair[1])));
        Some(early.chain(late).filter_map(|(key, value)| Some((key.as_str()?, value))))
    }

    pub(super) fn element(self, index: usize) -> Option<Value<'a>> {
        if let Node::List(ids) = self.node() { Some(self.at(*ids.get(index)?)) } else { None }
    }

    pub(super) fn as_global(self) -> Option<&'a str> {
        if let Node::Global(name) = self.node() { Some(name) } else { None }
    }

    /// The name of the class or function that made this object, and how it was called.
    pub(super) fn call(self) -> Option<(&'a str, &'a Call)> {
        let Node::Call(call) = self.node() else { return None };
        Some((self.at(call.callee).as_global()?, call))
    }

    /// Some fairseq releases store their settings as OmegaConf objects, each of which wraps one plain value.
    pub(super) fn without_omegaconf(self) -> Value<'a> {
        /// OmegaConf's objects have a handful of attributes; the bound keeps a walk over a list linear.
        const MAX_ATTRIBUTES: usize = 16;
        let content = || {
            let (_, call) = self.call().filter(|(class, _)| class.starts_with("omegaconf."))?;
            let Node::Dict(attributes) = &self.nodes[call.state?] else { return None };
            let mut pairs = attributes.chunks_exact(2).take(MAX_ATTRIBUTES);
            let pair = pairs.find(|pair| matches!(self.at(pair[0]).as_str(), Some("_content" | "_val")))?;
            Some(self.at(pair[1]))
        };
        content().unwrap_or(self)
    }
}
