//! Python's pickle format, protocols 2 to 5, read as data: a call is recorded and never made.
//!
//! Objects sit in one flat list and name each other by index. An opcode adds at most one and copies none, so time and
//! memory are linear in the input, and neither depth nor a cycle needs recursion, even on drop.

use std::collections::HashMap;

/// Why a file cannot be read.
pub(crate) type Problem = String;

/// An index into a list of [`Node`]s.
pub(crate) type Id = usize;

/// It bounds the memory that a file can claim. A fairseq checkpoint with forty tensors has about 4,000.
const MAX_OPCODES: usize = 1 << 20;

/// One Python object.
pub(crate) enum Node {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(Box<str>),
    /// A list, a tuple or a set.
    List(Vec<Id>),
    /// Keys and values, alternating.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(Box<str>),
    Call(Box<Call>),
    /// A reference to something outside the pickle, which is how PyTorch names a storage.
    Persistent(Id),
    /// Bytes, or anything else whose content is of no use here.
    Opaque,
}

/// The result of calling a function or a class, and what the pickle did to it afterwards.
pub(crate) struct Call {
    pub callee: Id,
    pub arguments: Id,
    /// The argument of `__setstate__`: usually the attributes, as a dict.
    pub state: Option<Id>,
    /// Keys and values given to `__setitem__`, alternating.
    pub items: Vec<Id>,
}

/// Removes the first `count` bytes of `input` and returns them.
pub(crate) fn take<'a>(input: &mut &'a [u8], count: u64) -> Result<&'a [u8], Problem> {
    let taken = usize::try_from(count).ok().and_then(|count| input.split_off(..count));
    taken.ok_or_else(|| "the file is cut short".into())
}

/// Removes a little-endian integer of `width` bytes, at most 8, from the front of `input`.
pub(crate) fn unsigned(input: &mut &[u8], width: u64) -> Result<u64, Problem> {
    Ok(take(input, width)?.iter().rfold(0, |high, &byte| high << 8 | u64::from(byte)))
}

/// Removes one pickle from the front of `input`, adds its objects to `nodes` and returns the outermost.
pub(crate) fn parse(input: &mut &[u8], nodes: &mut Vec<Node>) -> Result<Id, Problem> {
    let mut machine = Machine { input, nodes, stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    // A legacy file has five pickles, and the objects of the earlier ones count.
    for _ in machine.nodes.len()..MAX_OPCODES {
        match machine.unsigned(1)? as u8 {
            b'.' => return machine.pop(),
            opcode => machine.execute(opcode)?,
        }
    }
    Err(format!("the pickle has more than {MAX_OPCODES} opcodes"))
}

struct Machine<'a, 'file> {
    input: &'a mut &'file [u8],
    nodes: &'a mut Vec<Node>,
    stack: Vec<Id>,
    /// The stack's height at each open `MARK`.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<'file> Machine<'_, 'file> {
    /// Runs one opcode. The names in comments are those of Python's `pickletools`.
    fn execute(&mut self, opcode: u8) -> Result<(), Problem> {
        match opcode {
            0x80 => drop(take(self.input, 1)?),          // PROTO
            0x95 => drop(take(self.input, 8)?),          // FRAME
            b'(' => self.marks.push(self.stack.len()),   // MARK
            b'0' => drop(self.pop()?),                   // POP
            b'1' => drop(self.pop_marked()?),            // POP_MARK
            b'2' => self.stack.push(self.top()?),        // DUP
            b'q' | b'r' | 0x94 => self.memoize(opcode)?, // BINPUT, LONG_BINPUT, MEMOIZE
            b'h' => self.recall(1)?,                     // BINGET
            b'j' => self.recall(4)?,                     // LONG_BINGET
            b'a' => self.append(Some(1))?,               // APPEND
            b'e' | 0x90 => self.append(None)?,           // APPENDS, ADDITEMS
            b's' => self.set_items(Some(2))?,            // SETITEM
            b'u' => self.set_items(None)?,               // SETITEMS
            b'b' => self.set_state()?,                   // BUILD
            _ => {
                let node = self.create(opcode)?;
                let id = self.add(node);
                self.stack.push(id);
            }
        }
        Ok(())
    }

    /// Runs an opcode that makes an object.
    fn create(&mut self, opcode: u8) -> Result<Node, Problem> {
        Ok(match opcode {
            b'N' => Node::None,
            0x88 | 0x89 => Node::Bool(opcode == 0x88),   // NEWTRUE, NEWFALSE
            b'K' => Node::Int(self.unsigned(1)?.into()), // BININT1
            b'M' => Node::Int(self.unsigned(2)?.into()), // BININT2
            b'J' => integer(take(self.input, 4)?),       // BININT
            0x8a => integer(self.counted(1)?),           // LONG1
            0x8b => integer(self.counted(4)?),           // LONG4
            // INT: Python 2 falls back on decimal for an `int` of more than 32 bits.
            b'I' => self.line()?.parse().map_or(Node::Opaque, Node::Int),
            b'G' => Node::Float(f64::from_bits(self.unsigned(8)?.swap_bytes())), // BINFLOAT
            // Python 2's `str` serves for text and for bytes alike.
            0x8c | b'U' => text(self.counted(1)?), // SHORT_BINUNICODE, SHORT_BINSTRING
            b'X' | b'T' => text(self.counted(4)?), // BINUNICODE, BINSTRING
            0x8d => text(self.counted(8)?),        // BINUNICODE8
            b'C' => self.counted(1).map(|_| Node::Opaque)?, // SHORT_BINBYTES
            b'B' => self.counted(4).map(|_| Node::Opaque)?, // BINBYTES
            0x8e | 0x96 => self.counted(8).map(|_| Node::Opaque)?, // BINBYTES8, BYTEARRAY8
            0x82..=0x84 => self.unsigned(1 << (opcode - 0x82)).map(|_| Node::Opaque)?, // EXT1, EXT2, EXT4
            b']' | b')' | 0x8f => Node::List(Vec::new()), // EMPTY_LIST, EMPTY_TUPLE, EMPTY_SET
            b't' | 0x91 => Node::List(self.pop_marked()?), // TUPLE, FROZENSET
            0x85..=0x87 => Node::List(self.pop_many(Some(usize::from(opcode - 0x84)))?), // TUPLE1, TUPLE2, TUPLE3
            b'}' => Node::Dict(Vec::new()),        // EMPTY_DICT
            b'Q' => Node::Persistent(self.pop()?), // BINPERSID
            b'c' => global(self.line()?, self.line()?), // GLOBAL
            // STACK_GLOBAL
            0x93 => {
                let name = self.pop()?;
                let module = self.pop()?;
                match (&self.nodes[module], &self.nodes[name]) {
                    (Node::Str(module), Node::Str(name)) => global(module, name),
                    _ => Node::Opaque,
                }
            }
            // REDUCE, NEWOBJ, NEWOBJ_EX
            b'R' | 0x81 | 0x92 => {
                let count = if opcode == 0x92 { 3 } else { 2 };
                let operands = self.pop_many(Some(count))?;
                Node::Call(Box::new(Call {
                    callee: operands[0],
                    arguments: operands[1],
                    state: None,
                    items: Vec::new(),
                }))
            }
            b'o' => self.pop_marked().map(|_| Node::Opaque)?, // OBJ: an instance of a classic Python 2 class
            _ => return Err(format!("the pickle has the unknown opcode {opcode:#04x}")),
        })
    }

    fn add(&mut self, node: Node) -> Id {
        self.nodes.push(node);
        self.nodes.len() - 1
    }

    fn unsigned(&mut self, width: u64) -> Result<u64, Problem> {
        unsigned(self.input, width)
    }

    /// Bytes that follow their count, which is `width` bytes wide.
    fn counted(&mut self, width: u64) -> Result<&'file [u8], Problem> {
        let count = self.unsigned(width)?;
        take(self.input, count)
    }

    fn line(&mut self) -> Result<&'file str, Problem> {
        let length = self.input.iter().take_while(|&&byte| byte != b'\n').count();
        let line = take(self.input, length as u64 + 1)?;
        str::from_utf8(&line[..length]).map_err(|_| "the pickle has a name that is not UTF-8".into())
    }

    fn top(&self) -> Result<Id, Problem> {
        self.stack.last().copied().ok_or_else(missing_operand)
    }

    fn pop(&mut self) -> Result<Id, Problem> {
        self.stack.pop().ok_or_else(missing_operand)
    }

    /// The top `count` objects or, without a count, those above the last mark.
    fn pop_many(&mut self, count: Option<usize>) -> Result<Vec<Id>, Problem> {
        let height = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop().filter(|&mark| mark <= self.stack.len()),
        };
        let height = height.ok_or_else(missing_operand)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>, Problem> {
        self.pop_many(None)
    }

    fn memoize(&mut self, opcode: u8) -> Result<(), Problem> {
        let key = match opcode {
            b'q' => self.unsigned(1)?,
            b'r' => self.unsigned(4)?,
            _ => self.memo.len() as u64,
        };
        self.memo.insert(key, self.top()?);
        Ok(())
    }

    fn recall(&mut self, width: u64) -> Result<(), Problem> {
        let key = self.unsigned(width)?;
        let id = self.memo.get(&key).ok_or("the pickle refers to an object that it has not stored")?;
        self.stack.push(*id);
        Ok(())
    }

    fn append(&mut self, count: Option<usize>) -> Result<(), Problem> {
        let elements = self.pop_many(count)?;
        let target = self.top()?;
        if let Node::List(list) = &mut self.nodes[target] {
            list.extend(elements);
        }
        Ok(())
    }

    fn set_items(&mut self, count: Option<usize>) -> Result<(), Problem> {
        let items = self.pop_many(count)?;
        let target = self.top()?;
        if items.len() % 2 == 1 {
            return Err(missing_operand());
        }
        match &mut self.nodes[target] {
            Node::Dict(known) => known.extend(items),
            Node::Call(call) => call.items.extend(items),
            _ => {}
        }
        Ok(())
    }

    fn set_state(&mut self) -> Result<(), Problem> {
        let state = self.pop()?;
        let target = self.top()?;
        if let Node::Call(call) = &mut self.nodes[target] {
            call.state = Some(state);
        }
        Ok(())
    }
}

fn missing_operand() -> Problem {
    "the pickle has an opcode without its operands".into()
}

/// Decodes little-endian two's complement.
fn integer(bytes: &[u8]) -> Node {
    if bytes.len() > size_of::<i128>() {
        return Node::Opaque;
    }
    let sign = if bytes.last().is_some_and(|&high| high >= 0x80) { -1 } else { 0 };
    Node::Int(bytes.iter().rfold(sign, |high, &byte| high << 8 | i128::from(byte)))
}

fn text(bytes: &[u8]) -> Node {
    str::from_utf8(bytes).map_or(Node::Opaque, |text| Node::Str(text.into()))
}

fn global(module: &str, name: &str) -> Node {
    // A memoised name can be used any number of times, so only a short one may be copied. Those we know are short.
    if module.len() + name.len() > 64 { Node::Opaque } else { Node::Global(format!("{module}.{name}").into()) }
}
