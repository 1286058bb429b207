//! Loads kernels, launches them, and captures launches as graphs.

use std::ffi::{CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use cudarc::driver::sys;

use super::library::check;
use super::stream::{Owned, Stream};
use crate::backend::cuda::abi::Geometry;
use crate::error::Result;

pub type Module = Owned<sys::CUmodule>;
pub type Graph = Owned<sys::CUgraphExec>;

/// A kernel of a loaded [`Module`].
#[derive(Clone, Copy)]
pub struct Function {
    raw: sys::CUfunction,
    geometry: Geometry,
}

// SAFETY: as for `Stream`.
unsafe impl Send for Function {}

/// The blocks of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub blocks: usize,
    /// How many consecutive blocks share their shared memory. It divides `blocks`.
    pub cluster: usize,
}

impl From<usize> for Grid {
    fn from(blocks: usize) -> Grid {
        Grid { blocks: blocks.max(1), cluster: 1 }
    }
}

fn attributes(grid: Grid, dependent: bool) -> Vec<sys::CUlaunchAttribute> {
    use sys::{CUlaunchAttributeID as Id, CUlaunchAttributeValue as Value};
    let mut attributes = Vec::new();
    let mut add = |id, value| attributes.push(sys::CUlaunchAttribute { id, pad: [0; 4], value });
    if dependent {
        let allowed = Value { programmaticStreamSerializationAllowed: 1 };
        add(Id::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, allowed);
    }
    if grid.cluster > 1 {
        let size = sys::CUlaunchAttributeValue_union__bindgen_ty_1 { x: grid.cluster as u32, y: 1, z: 1 };
        add(Id::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, Value { clusterDim: size });
    }
    attributes
}

impl Stream {
    /// `fatbin` is nvcc's output, aligned to 8 bytes.
    pub fn load(self: &Arc<Self>, fatbin: &'static [u8]) -> Result<Module> {
        let mut module = null_mut();
        // SAFETY: a fatbin states its own length.
        unsafe {
            driver!(cuModuleLoadData(&mut module, fatbin.as_ptr().cast()))?;
            Ok(self.own(module, function!(cuModuleUnload(_))?))
        }
    }

    /// The function is valid for as long as `module` is.
    pub fn function(&self, module: &Module, name: &str) -> Result<Function> {
        use sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as SHARED_LIMIT;
        let symbol = |suffix| CString::new(format!("{name}{suffix}")).expect("kernel names have no NUL");
        let [kernel_name, geometry_name] = ["", "_geometry"].map(symbol);
        let mut raw = null_mut();
        let mut address = 0;
        let mut bytes = 0;
        // SAFETY: the names end in NUL, and each other pointer is to a live local.
        unsafe {
            driver!(cuModuleGetFunction(&mut raw, module.raw, kernel_name.as_ptr()))?;
            driver!(cuModuleGetGlobal_v2(&mut address, &mut bytes, module.raw, geometry_name.as_ptr()))?;
            let geometry = self.download::<Geometry>(address, 1)?[0];
            driver!(cuFuncSetAttribute(raw, SHARED_LIMIT, geometry.shared_bytes))?;
            Ok(Function { raw, geometry })
        }
    }

    /// A `dependent` kernel may start before the one in front of it has ended.
    ///
    /// # Safety
    /// `arguments` point to values of the kernel's parameter types.
    pub unsafe fn launch(
        &self,
        function: Function,
        grid: Grid,
        arguments: &mut [*mut c_void],
        dependent: bool,
    ) -> Result<()> {
        let mut attributes = attributes(grid, dependent);
        let config = self.config(function, grid, &mut attributes);
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        unsafe { driver!(cuLaunchKernelEx(&config, function.raw, arguments.as_mut_ptr(), null_mut())) }
    }

    /// How many clusters of `size` blocks of `function` the device runs at once. A small partition of a card may run none.
    pub fn resident_clusters(&self, function: Function, size: usize) -> Result<usize> {
        let grid = Grid { blocks: size, cluster: size };
        let mut attributes = attributes(grid, false);
        let config = self.config(function, grid, &mut attributes);
        let mut largest = 0;
        let mut clusters = 0;
        // SAFETY: each pointer is to a live local.
        unsafe {
            driver!(cuOccupancyMaxPotentialClusterSize(&mut largest, function.raw, &config))?;
            if size <= largest as usize {
                driver!(cuOccupancyMaxActiveClusters(&mut clusters, function.raw, &config))?;
            }
        }
        Ok(clusters as usize)
    }

    fn config(&self, function: Function, grid: Grid, attributes: &mut [sys::CUlaunchAttribute]) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: grid.blocks as u32,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: function.geometry.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: function.geometry.shared_bytes as u32,
            hStream: self.raw,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }

    /// Records what `enqueue` puts on the stream, without running it.
    pub fn capture(self: &Arc<Self>, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: each pointer is to a live local, and the capture is ended whether or not `enqueue` fails.
        unsafe {
            // Other threads may allocate meanwhile, for engines of their own.
            driver!(cuStreamBeginCapture_v2(self.raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let enqueued = enqueue();
            let ended = driver!(cuStreamEndCapture(self.raw, &mut graph));
            let captured = ended.and_then(|()| Ok(self.own(graph, function!(cuGraphDestroy(_))?)));
            let captured = enqueued.and(captured)?;
            // Without this flag a graph forgets the priorities of the streams that it was captured from.
            let flags = sys::CUgraphInstantiate_flags::CUDA_GRAPH_INSTANTIATE_FLAG_USE_NODE_PRIORITY;
            driver!(cuGraphInstantiateWithFlags(&mut executable, captured.raw, flags.0 as u64))?;
            Ok(self.own(executable, function!(cuGraphExecDestroy(_))?))
        }
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: the graph is live. Its owner drops it before the memory that it names.
        unsafe { driver!(cuGraphLaunch(graph.raw, self.raw)) }
    }
}
