//! NCCL, loaded when a job has several ranks.

use std::ffi::{CStr, OsString, c_char, c_int, c_uint, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use libloading::Library;

use super::abi::Address;
use super::driver::{Context, Stream};
use crate::error::{Error, Result};
use crate::ranks::Team;

const PATH_VARIABLE: &str = "GCNN_NCCL";
const NAMES: [&str; 2] = ["libnccl.so.2", "libnccl.so"];
/// Version 2.17 is the first that takes a limit on its blocks.
const OLDEST_VERSION: c_int = 21_700;

/// Each of these overrides the limit that a communicator is given on its blocks.
const BLOCKS_VARIABLES: [&str; 4] = ["NCCL_MIN_NCHANNELS", "NCCL_MIN_NRINGS", "NCCL_MIN_CTAS", "NCCL_MAX_CTAS"];
const POLL: Duration = Duration::from_micros(50);

type Status = c_int;
const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;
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

/// What a collective makes of the ranks' arrays.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Operation {
    SumF32,
    SumF64,
    MaxI32,
    /// Each rank has filled its own share of the array, and gets the others'. The count is that of one share.
    GatherBytes,
}

// These are values of `ncclDataType_t`, and then of `ncclRedOp_t`.
const U8: c_int = 1;
const I32: c_int = 2;
const F32: c_int = 7;
const F64: c_int = 8;
const SUM: c_int = 0;
const MAX: c_int = 2;

/// All-reduce and broadcast, whose fifth argument is the operation or the root.
type Collective = unsafe extern "C" fn(Address, Address, usize, c_int, c_int, Handle, Handle) -> Status;

struct Api {
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
    last_error: unsafe extern "C" fn(Handle) -> *const c_char,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> Status,
    async_error: unsafe extern "C" fn(Handle, *mut Status) -> Status,
    abort: unsafe extern "C" fn(Handle) -> Status,
    all_reduce: Collective,
    broadcast: Collective,
    all_gather: unsafe extern "C" fn(Address, Address, usize, c_int, Handle, Handle) -> Status,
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
                last_error: symbol!("ncclGetLastError"),
                unique_id: symbol!("ncclGetUniqueId"),
                init_rank: symbol!("ncclCommInitRankConfig"),
                async_error: symbol!("ncclCommGetAsyncError"),
                abort: symbol!("ncclCommAbort"),
                all_reduce: symbol!("ncclAllReduce"),
                broadcast: symbol!("ncclBroadcast"),
                all_gather: symbol!("ncclAllGather"),
                _library: library,
            })
        }
    }

    /// `task` completes "NCCL failed to …".
    fn check(&self, task: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: any status has a static text, and the last error is a text too, whatever the communicator.
        let texts =
            unsafe { [(self.error_string)(status), (self.last_error)(null_mut())].map(|text| CStr::from_ptr(text)) };
        let texts = texts.map(CStr::to_string_lossy);
        let said: Vec<&str> = texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty()).collect();
        Err(Error::Device(format!("NCCL failed to {task}: {}", said.join("; "))))
    }
}

/// How many blocks the environment lets NCCL's kernels have, whatever their limit. It is 0 if it does not say.
pub fn blocks_set_by_environment() -> usize {
    BLOCKS_VARIABLES.iter().filter_map(|name| std::env::var(name).ok()?.parse().ok()).max().unwrap_or(0)
}

/// Fails if NCCL cannot be used.
pub fn probe() -> Result<()> {
    Api::get().map(drop)
}

/// This rank's end of the job's collectives. No call into it blocks, so that a rank which hangs cannot hold this one.
pub struct Communicator {
    api: &'static Api,
    team: Arc<Team>,
    context: Arc<Context>,
    /// An address that only NCCL reads.
    handle: usize,
    aborting: Option<JoinHandle<Status>>,
}

impl Communicator {
    /// Every rank calls this, with `context` bound. NCCL's kernels will have at most `max_blocks`.
    pub fn join(team: Arc<Team>, context: Arc<Context>, max_blocks: usize) -> Result<Communicator> {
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
            blocking: 0,
            // Its default on Hopper is clusters of four, which the few scattered SMs that are left to it may not fit.
            cluster_size: 1,
            min_blocks: UNSET,
            max_blocks: max_blocks as c_int,
            network: null(),
        };
        // SAFETY: both pointers are to live locals.
        let status = unsafe { (api.init_rank)(&mut handle, team.size as c_int, id, team.rank as c_int, &mut config) };
        let communicator = Communicator { api, team, context, handle: handle.expose_provenance(), aborting: None };
        communicator.complete("connect the ranks, which each need a GPU of their own", status)?;
        Ok(communicator)
    }

    /// Waits until a call that returned `status` has done its part on the host, unless the team gives up first.
    fn complete(&self, task: &str, mut status: Status) -> Result<()> {
        while status == IN_PROGRESS {
            self.team.check()?;
            thread::sleep(POLL);
            status = self.status()?;
        }
        self.api.check(task, status)
    }

    fn status(&self) -> Result<Status> {
        let handle = self.handle()?;
        let mut status = SUCCESS;
        // SAFETY: the communicator is live, and the pointer is to a live local.
        self.api.check("report its state", unsafe { (self.api.async_error)(handle, &mut status) })?;
        Ok(status)
    }

    fn handle(&self) -> Result<Handle> {
        if self.aborting.is_some() {
            return Err(Error::Device("the ranks are no longer connected".into()));
        }
        Ok(self.handle as Handle)
    }

    /// Starts a collective in place, on `count` elements.
    pub fn exchange(&self, stream: &Stream, array: Address, count: usize, operation: Operation) -> Result<()> {
        let (api, handle, stream) = (self.api, self.handle()?, stream.handle());
        let own_share = array + (self.team.rank * count) as u64;
        // SAFETY: the communicator and the stream are live, and the host never reads the device address.
        let status = unsafe {
            match operation {
                Operation::SumF32 => (api.all_reduce)(array, array, count, F32, SUM, handle, stream),
                Operation::SumF64 => (api.all_reduce)(array, array, count, F64, SUM, handle, stream),
                Operation::MaxI32 => (api.all_reduce)(array, array, count, I32, MAX, handle, stream),
                Operation::GatherBytes => (api.all_gather)(own_share, array, count, U8, handle, stream),
            }
        };
        self.complete("exchange the gradients", status)
    }

    /// Gives every rank the `count` floats of rank 0.
    pub fn broadcast(&self, stream: &Stream, array: Address, count: usize) -> Result<()> {
        let handle = self.handle()?;
        // SAFETY: as in `exchange`.
        let status = unsafe { (self.api.broadcast)(array, array, count, F32, 0, handle, stream.handle()) };
        self.complete("share the weights", status)
    }

    /// Fails if a collective has.
    pub fn check(&self) -> Result<()> {
        self.complete("reach another rank", self.status()?)
    }

    /// Ends the collectives that are running. NCCL then waits until the graphs that hold any are destroyed, so this
    /// takes a thread of its own, and those graphs must be dropped before the communicator is.
    pub fn abort(&mut self) {
        let (api, handle, context) = (self.api, self.handle, self.context.clone());
        let abort = move || {
            // On a thread without a context, NCCL up to 2.23 would open one on the first GPU.
            let _ = context.bind();
            // SAFETY: the handle is live or null, and `aborting` keeps it from being used again.
            unsafe { (api.abort)(handle as Handle) }
        };
        self.aborting.get_or_insert_with(|| thread::spawn(abort));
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
