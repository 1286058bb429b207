//! Writes what `torch.load` reads: a zip of one pickle, and a file of raw floats for each tensor.

use std::io::{self, Seek, SeekFrom, Write};

use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

/// The opcodes of pickle's protocol 2 that are written, by the names that Python gives them.
mod opcode {
    pub const PROTO: u8 = 0x80;
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';
    pub const NONE: u8 = b'N';
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8a;
    pub const BINFLOAT: u8 = b'G';
    pub const BINUNICODE: u8 = b'X';
    pub const TUPLE: u8 = b't';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPENDS: u8 = b'e';
    pub const EMPTY_DICT: u8 = b'}';
    pub const SETITEMS: u8 = b'u';
    pub const GLOBAL: u8 = b'c';
    pub const REDUCE: u8 = b'R';
    pub const NEWOBJ: u8 = 0x81;
    pub const BUILD: u8 = b'b';
    pub const BINPERSID: u8 = b'Q';
}

/// A Python object.
pub(crate) enum Object {
    None,
    Bool(bool),
    Int(usize),
    Float(f64),
    Text(String),
    List(Vec<Object>),
    Dict(Vec<(String, Object)>),
    /// An `argparse.Namespace` with these attributes.
    Namespace(Vec<(String, Object)>),
    /// A tensor of f32, whose values are in the file of this number.
    Tensor {
        number: usize,
        shape: Vec<usize>,
    },
}

/// A checkpoint that is being written. Its tensors come first, so that only one is in memory at a time.
pub(crate) struct CheckpointWriter<W: Write + Seek> {
    zip: ZipWriter<Abandonable<W>>,
    tensors: usize,
}

/// Takes all that comes after a failure for written. A zip that is dropped tries to finish, and prints any error.
struct Abandonable<W> {
    out: W,
    has_failed: bool,
    position: u64,
}

impl<W: Write> Write for Abandonable<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let written = if self.has_failed { Ok(bytes.len()) } else { self.out.write(bytes) };
        self.has_failed |= written.is_err();
        written.inspect(|&count| self.position += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl<W: Seek> Seek for Abandonable<W> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = match to {
            SeekFrom::Start(position) if self.has_failed => position,
            _ if self.has_failed => self.position,
            _ => self.out.seek(to)?,
        };
        Ok(self.position)
    }
}

impl<W: Write + Seek> CheckpointWriter<W> {
    pub fn new(out: W) -> CheckpointWriter<W> {
        CheckpointWriter { zip: ZipWriter::new(Abandonable { out, has_failed: false, position: 0 }), tensors: 0 }
    }

    /// Writes a tensor's values, and returns the object that stands for it.
    pub fn tensor(&mut self, shape: &[usize], values: &[f32]) -> io::Result<Object> {
        let number = self.tensors;
        self.tensors += 1;
        self.file(&format!("data/{number}"), bytemuck::cast_slice(values))?;
        Ok(Object::Tensor { number, shape: shape.to_vec() })
    }

    pub fn finish(mut self, root: &Object) -> io::Result<()> {
        let mut pickle = Pickle(vec![opcode::PROTO, 2]);
        pickle.object(root).op(opcode::STOP);
        self.file("data.pkl", &pickle.0)?;
        self.file("version", b"3\n")?;
        self.zip.finish()?.flush()
    }

    fn file(&mut self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
        self.zip.start_file(format!("archive/{name}"), stored.large_file(bytes.len() >= u32::MAX as usize))?;
        self.zip.write_all(bytes)
    }
}

struct Pickle(Vec<u8>);

impl Pickle {
    fn object(&mut self, object: &Object) -> &mut Pickle {
        match object {
            Object::None => self.op(opcode::NONE),
            Object::Bool(value) => self.op(if *value { opcode::NEWTRUE } else { opcode::NEWFALSE }),
            Object::Int(value) => self.int(*value),
            Object::Float(value) => self.op(opcode::BINFLOAT).bytes(&value.to_be_bytes()),
            Object::Text(text) => self.text(text),
            Object::List(items) => {
                self.op(opcode::EMPTY_LIST).op(opcode::MARK);
                items.iter().fold(self, Pickle::object).op(opcode::APPENDS)
            }
            Object::Dict(items) => self.dict(items),
            Object::Namespace(attributes) => {
                self.global("argparse", "Namespace").ints(&[]).op(opcode::NEWOBJ);
                self.dict(attributes).op(opcode::BUILD)
            }
            Object::Tensor { number, shape } => self.tensor(*number, shape),
        }
    }

    /// Writes `_rebuild_tensor_v2(storage, offset, shape, strides, requires_grad, hooks)`.
    fn tensor(&mut self, number: usize, shape: &[usize]) -> &mut Pickle {
        let strides: Vec<usize> = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        self.global("torch._utils", "_rebuild_tensor_v2").op(opcode::MARK);
        self.op(opcode::MARK).text("storage").global("torch", "FloatStorage").text(&number.to_string());
        self.text("cpu").int(shape.iter().product()).op(opcode::TUPLE).op(opcode::BINPERSID);
        self.int(0).ints(shape).ints(&strides).op(opcode::NEWFALSE);
        self.global("collections", "OrderedDict").ints(&[]).op(opcode::REDUCE);
        self.op(opcode::TUPLE).op(opcode::REDUCE)
    }

    fn dict(&mut self, items: &[(String, Object)]) -> &mut Pickle {
        self.op(opcode::EMPTY_DICT).op(opcode::MARK);
        items.iter().fold(self, |pickle, (key, value)| pickle.text(key).object(value)).op(opcode::SETITEMS)
    }

    /// Writes a tuple.
    fn ints(&mut self, values: &[usize]) -> &mut Pickle {
        values.iter().copied().fold(self.op(opcode::MARK), Pickle::int).op(opcode::TUPLE)
    }

    fn int(&mut self, value: usize) -> &mut Pickle {
        self.op(opcode::LONG1).bytes(&[8]).bytes(&(value as u64).to_le_bytes())
    }

    fn text(&mut self, text: &str) -> &mut Pickle {
        self.op(opcode::BINUNICODE).bytes(&(text.len() as u32).to_le_bytes()).bytes(text.as_bytes())
    }

    fn global(&mut self, module: &str, name: &str) -> &mut Pickle {
        self.op(opcode::GLOBAL).bytes(format!("{module}\n{name}\n").as_bytes())
    }

    fn op(&mut self, opcode: u8) -> &mut Pickle {
        self.bytes(&[opcode])
    }

    fn bytes(&mut self, bytes: &[u8]) -> &mut Pickle {
        self.0.extend_from_slice(bytes);
        self
    }
}
