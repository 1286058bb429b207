//! NCCL, loaded when a job has several ranks.

use std::ffi::{CStr, OsString, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;
use std::thread::{self, JoinHandle};

use libloading::Library;

use super::abi::Address;
use super::driver::Stream;
use crate::error::{Error, Result};
use crate::ranks::Team;

const PATH_VARIABLE: &str = "GCNN_NCCL";
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// Version 2.17 is the first that takes a limit on its blocks.
const OLDEST_VERSION: c_int = 21_700;

type Status = c_int;
type Handle = *mut c_void;

#[repr(C)]
struct UniqueId([u8; 128]);

/// `ncclConfig_t` as of [`OLDEST_VERSION`]. Later versions fill in what they have added.
#[repr(C)]
struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cluster_size: c_int,
    min_blocks: c_int,
    max_blocks: c_int,
    network: *const c_char,
}

/// What an all-reduce makes of the ranks' arrays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    SumF32,
    SumF64,
    MaxI32,
}

impl Operation {
    /// Its `ncclDataType_t` and `ncclRedOp_t`.
    fn codes(self) -> (c_int, c_int) {
        match self {
            Operation::SumF32 => (7, 0),
            Operation::SumF64 => (8, 0),
            Operation::MaxI32 => (2, 2),
        }
    }
}

/// All-reduce and broadcast, whose fifth argument is the operation or the root.
type Collective = unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Handle, Handle) -> Status;

struct Api {
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status,
    async_error: unsafe extern "C" fn(Handle, *mut Status) -> Status,
    abort: unsafe extern "C" fn(Handle) -> Status,
    all_reduce: Collective,
    broadcast: Collective,
    _library: Library,
}

impl Api {
    fn get() -> Result<&'static Api> {
        static API: OnceLock<Result<Api, String>> = OnceLock::new();
        API.get_or_init(Api::find).as_ref().map_err(|problem| {
            Error::Device(format!(
                "several GPUs need NCCL 2.17 or later, and {problem}. Install it, or set {PATH_VARIABLE} to the copy \
                 that PyTorch installs: site-packages/nvidia/nccl/lib/libnccl.so.2"
            ))
        })
    }

    fn find() -> Result<Api, String> {
        let given = std::env::var_os(PATH_VARIABLE).filter(|path| !path.is_empty());
        let names = match given {
            Some(path) => vec![path],
            None => NAMES.map(OsString::from).to_vec(),
        };
        // SAFETY: loading runs only NCCL's initialisers.
        let loaded = names.iter().find_map(|name| Some((name.display(), unsafe { Library::new(name) }.ok()?)));
        let (file, library) = loaded.ok_or_else(|| format!("{} cannot be loaded", names[0].display()))?;
        macro_rules! symbol {
            ($name:literal) => {
                *library.get($name).map_err(|_| format!("{file} has no {}", $name))?
            };
        }
        // SAFETY: the types are those of `nccl.h`, and the library stays loaded with its functions.
        unsafe {
            let get_version: unsafe extern "C" fn(*mut c_int) -> Status = symbol!("ncclGetVersion");
            let mut version = 0;
            if get_version(&mut version) != 0 || version < OLDEST_VERSION {
                return Err(format!("{file} has the version code {version}"));
            }
            Ok(Api {
                error_string: symbol!("ncclGetErrorString"),
                unique_id: symbol!("ncclGetUniqueId"),
                init_rank: symbol!("ncclCommInitRankConfig"),
                async_error: symbol!("ncclCommGetAsyncError"),
                abort: symbol!("ncclCommAbort"),
                all_reduce: symbol!("ncclAllReduce"),
                broadcast: symbol!("ncclBroadcast"),
                _library: library,
            })
        }
    }

    /// `task` completes "NCCL failed to …".
    fn check(&self, task: &str, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: any status has a static text.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::Device(format!("NCCL failed to {task}: {text}")))
    }
}

/// Fails if NCCL cannot be used.
pub fn probe() -> Result<()> {
    Api::get().map(drop)
}

/// This rank's end of the job's collectives.
pub struct Communicator {
    api: &'static Api,
    /// An address that only NCCL reads.
    handle: usize,
    aborting: Option<JoinHandle<Status>>,
}

impl Communicator {
    /// Every rank calls this, with its device's context bound. NCCL's kernels will have at most `max_blocks`.
    pub fn join(team: &Team, max_blocks: usize) -> Result<Communicator> {
        const UNSET: c_int = c_int::MIN;
        let api = Api::get()?;
        let mut id = UniqueId([0; _]);
        let mut handle = null_mut();
        if team.leads() {
            // SAFETY: the pointer is to a live local.
            api.check("start", unsafe { (api.unique_id)(&mut id) })?;
        }
        let shared: Vec<u8> = team.broadcast(team.leads().then(|| id.0.to_vec()))?;
        for (byte, shared) in id.0.iter_mut().zip(shared) {
            *byte = shared;
        }
        let mut config = Config {
            size: size_of::<Config>(),
            magic: 0xcafe_beef,
            version: OLDEST_VERSION as c_uint,
            blocking: 1,
            // Its default on Hopper is clusters of four, which the few scattered SMs that are left to it may not fit.
            cluster_size: 1,
            min_blocks: UNSET,
            max_blocks: max_blocks as c_int,
            network: null(),
        };
        // SAFETY: both pointers are to live locals.
        let status = unsafe { (api.init_rank)(&mut handle, team.size as c_int, id, team.rank as c_int, &mut config) };
        api.check("connect the ranks, which each need a GPU of their own (NCCL_DEBUG=WARN says more)", status)?;
        Ok(Communicator { api, handle: handle.expose_provenance(), aborting: None })
    }

    fn handle(&self) -> Result<Handle> {
        if self.aborting.is_some() {
            return Err(Error::Device("the ranks are no longer connected".into()));
        }
        Ok(self.handle as Handle)
    }

    /// Reduces `count` elements in place.
    pub fn all_reduce(&self, stream: &Stream, array: Address, count: usize, operation: Operation) -> Result<()> {
        let handle = self.handle()?;
        let (element, operation) = operation.codes();
        // SAFETY: the communicator and the stream are live, and the host never reads the device address.
        let status = unsafe { (self.api.all_reduce)(array, array, count, element, operation, handle, stream.handle()) };
        self.api.check("reduce the gradients", status)
    }

    /// Gives every rank the `count` floats of rank 0.
    pub fn broadcast(&self, stream: &Stream, array: Address, count: usize) -> Result<()> {
        let handle = self.handle()?;
        let (element, _) = Operation::SumF32.codes();
        // SAFETY: as in `all_reduce`.
        let status = unsafe { (self.api.broadcast)(array, array, count, element, 0, handle, stream.handle()) };
        self.api.check("share the weights", status)
    }

    /// Fails if a collective has.
    pub fn check(&self) -> Result<()> {
        let handle = self.handle()?;
        let mut status = 0;
        // SAFETY: the communicator is live, and the pointer is to a live local.
        self.api.check("report its state", unsafe { (self.api.async_error)(handle, &mut status) })?;
        self.api.check("reach another rank", status)
    }

    /// Ends the collectives that are running. NCCL then waits until the graphs that hold any are destroyed, so this
    /// takes a thread of its own, and those graphs must be dropped before the communicator is.
    pub fn abort(&mut self) {
        let abort = self.api.abort;
        let handle = self.handle;
        // SAFETY: the handle is live, and `aborting` keeps it from being used again.
        self.aborting.get_or_insert_with(|| thread::spawn(move || unsafe { abort(handle as Handle) }));
    }
}

impl Drop for Communicator {
    /// Unlike `ncclCommDestroy`, aborting waits for no other rank.
    fn drop(&mut self) {
        self.abort();
        if let Some(aborting) = self.aborting.take() {
            // A failure leaves nothing to do here.
            let _ = aborting.join();
        }
    }
}
