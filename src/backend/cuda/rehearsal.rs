//! Plays a guest's host, for `gcnn doctor`: it lends memory and a stream, and captures the call in a graph.

use super::driver::{self, Memory};
use super::guest::Guest;
use crate::backend::operation::{Call, Operation};
use crate::error::Result;

impl Guest {
    /// Copies `tensors` to the device, makes the call that `describe` builds from their addresses, and copies them back.
    ///
    /// # Safety
    /// The call names only these tensors, and each is as large as the call needs.
    pub unsafe fn rehearse(
        &mut self,
        operation: &Operation,
        tensors: &mut [Vec<u32>],
        describe: impl FnOnce(&[u64]) -> Call,
    ) -> Result<()> {
        let stream = self.gpu.stream.sibling()?;
        let allocate = |bytes| stream.allocate(bytes, "an operation");
        let copies = tensors.iter().map(|words| allocate(size_of_val(&**words))).collect::<Result<Vec<_>>>()?;
        let addresses: Vec<_> = copies.iter().map(Memory::address).collect();
        tensors.iter().zip(&addresses).try_for_each(|(words, &address)| stream.upload(address, words))?;
        let call = describe(&addresses);
        let workspace = allocate(self.workspace_bytes(operation, &call))?;
        // SAFETY: the caller's promise, and the graph is dropped before the memory.
        let enqueue = || unsafe { self.enqueue(operation, &call, stream.handle() as u64, workspace.address()) };
        let graph = stream.capture(|| driver::unnoticed(enqueue))?;
        // The second run finds whatever the first has left in the workspace.
        (0..2).try_for_each(|_| stream.replay(&graph))?;
        for (words, address) in tensors.iter_mut().zip(addresses) {
            *words = stream.download(address, words.len())?;
        }
        Ok(())
    }

    /// The kernels that have run so far.
    pub fn launched_kernels(&self) -> Vec<String> {
        self.kernels.names()
    }
}
