//! Runs batches: keeps one graph per shape, the arena that they share, and the host buffers that they copy through.

use std::collections::HashMap;
use std::sync::Arc;

use super::abi::Address;
use super::branches::BranchStreams;
use super::driver::{Event, Graph, Memory, Pinned, Stream};
use super::kernels::Kernels;
use super::layout::{Layout, PlanShape};
use super::parameters::Addresses;
use super::plan::{Context, MailboxAddresses, Plan, PlanIo, plan};
use super::reducer::Reducer;
use super::upload::{Contents, Upload};
use crate::error::Result;

/// Training alternates between the first two and scoring between the others, so that the host fills one while the
/// device works from another.
const MAILBOXES: usize = 4;
pub const SCORING_MAILBOXES: [usize; 2] = [2, 3];

/// Past this many kernel nodes in all, the graphs are dropped and made again as needed.
const MAX_CACHED_LAUNCHES: usize = 100_000;

/// The host's end of a graph's upload and result.
struct Mailbox {
    upload: Pinned,
    result: Pinned,
    finished: Event,
}

pub struct Runner {
    stream: Arc<Stream>,
    // Graphs come first, so that they are dropped before what they name.
    // Each is for one shape and one mailbox.
    graphs: HashMap<(PlanShape, usize), (Graph, PlanIo)>,
    /// The parameter store's arrays, as the graphs know them.
    addresses: Addresses,
    /// There is one only in a job of several ranks.
    pub reducer: Option<Reducer>,
    branches: BranchStreams,
    cached_launches: usize,
    mailboxes: Vec<Mailbox>,
    arena: Memory,
    pub kernels: Kernels,
}

impl Runner {
    pub fn new(stream: Arc<Stream>) -> Result<Runner> {
        const FIRST_BYTES: usize = 4096;
        let mailbox = |_| {
            let upload = stream.allocate_pinned(FIRST_BYTES)?;
            let result = stream.allocate_pinned(FIRST_BYTES)?;
            Ok(Mailbox { upload, result, finished: stream.event()? })
        };
        let mailboxes = (0..MAILBOXES).map(mailbox).collect::<Result<_>>()?;
        let arena = allocate_arena(&stream, 0)?;
        Ok(Runner {
            kernels: Kernels::new(stream.clone()),
            branches: BranchStreams::new(stream.clone()),
            stream,
            graphs: HashMap::new(),
            addresses: Addresses::default(),
            reducer: None,
            cached_launches: 0,
            mailboxes,
            arena,
        })
    }

    pub fn arena_bytes(&self) -> usize {
        self.arena.bytes
    }

    /// Starts a batch, as one graph launch. The last result on `mailbox` must have been read.
    pub fn start(&mut self, context: Context, contents: &Contents, mailbox: usize) -> Result<&PlanIo> {
        if std::mem::replace(&mut self.addresses, context.addresses) != context.addresses {
            self.forget_graphs();
        }
        let key = (contents.layout.shape, mailbox);
        let mut is_cached = self.graphs.contains_key(&key);
        if contents.layout.shape.reduces
            && let Some(reducer) = &self.reducer
        {
            is_cached = reducer.holds_for_all(is_cached)?;
        }
        let _limit = self.reducer.as_ref().map(Reducer::limit_wait).transpose()?;
        if !is_cached {
            let compiled = self.compile(context, contents.layout, mailbox)?;
            self.graphs.insert(key, compiled);
        }
        let (graph, io) = &self.graphs[&key];
        let mailbox = &mut self.mailboxes[mailbox];
        io.upload.write(mailbox.upload.contents(), contents, &io.parts);
        self.stream.replay(graph)?;
        mailbox.finished.record()?;
        Ok(io)
    }

    /// Waits for the batch that was last started on `mailbox`.
    pub fn result(&mut self, mailbox: usize) -> Result<&[u8]> {
        let finished = &self.mailboxes[mailbox].finished;
        match &mut self.reducer {
            Some(reducer) if !SCORING_MAILBOXES.contains(&mailbox) => reducer.wait(finished)?,
            _ => finished.wait()?,
        }
        Ok(self.mailboxes[mailbox].result.contents())
    }

    /// Makes a plan in the arena, which grows to fit it, and returns it with the arena's address.
    pub fn plan(&mut self, context: Context, layout: &Layout) -> Result<(Plan, Address)> {
        let mut made = plan(context, layout, self.arena.address());
        if made.arena_bytes > self.arena.bytes {
            self.forget_graphs();
            // The old one goes first, since there may not be room for both.
            self.arena = allocate_arena(&self.stream, 0)?;
            self.arena = allocate_arena(&self.stream, made.arena_bytes)?;
            made = plan(context, layout, self.arena.address());
        }
        Ok((made, self.arena.address()))
    }

    fn compile(&mut self, context: Context, layout: &Layout, mailbox: usize) -> Result<(Graph, PlanIo)> {
        let upload_bytes = Upload::new(&layout.shape).bytes;
        let result_bytes = layout.shape.result_bytes();
        let Mailbox { upload, result, .. } = &self.mailboxes[mailbox];
        if upload.bytes < upload_bytes || result.bytes < result_bytes || self.cached_launches > MAX_CACHED_LAUNCHES {
            self.forget_graphs();
        }
        let Mailbox { upload, result, .. } = &mut self.mailboxes[mailbox];
        for (pinned, bytes) in [(&mut *upload, upload_bytes), (&mut *result, result_bytes)] {
            if pinned.bytes < bytes {
                *pinned = self.stream.allocate_pinned(bytes.next_power_of_two())?;
            }
        }
        let addresses = MailboxAddresses { upload: upload.device_address, result: result.device_address };
        let (Plan { launches, collectives, io, .. }, arena) =
            self.plan(Context { mailbox: Some(addresses), ..context }, layout)?;
        self.cached_launches += launches.len();

        let ready = self.kernels.prepare(&launches)?;
        let mailbox = &self.mailboxes[mailbox];
        let stream = &self.stream;
        self.branches.provide_for(&ready)?;
        if let Some(reducer) = &mut self.reducer {
            reducer.rehearse(&collectives)?;
        }
        let graph = stream.capture(|| {
            if io.uses_mailbox {
                return self.branches.enqueue(&ready);
            }
            stream.start_upload(arena, &mailbox.upload, upload_bytes)?;
            match &self.reducer {
                Some(reducer) if layout.shape.reduces => reducer.enqueue(&ready, &collectives)?,
                _ => self.branches.enqueue(&ready)?,
            }
            stream.start_download(&mailbox.result, io.result, result_bytes)
        })?;
        Ok((graph, io))
    }

    pub fn forget_graphs(&mut self) {
        self.graphs.clear();
        self.cached_launches = 0;
    }
}

impl Drop for Runner {
    /// Dropping a graph waits for the stream, where a collective may be waiting for a rank that has gone.
    fn drop(&mut self) {
        if let Some(reducer) = &mut self.reducer {
            reducer.abort();
        }
    }
}

pub fn allocate_arena(stream: &Arc<Stream>, bytes: usize) -> Result<Memory> {
    stream.allocate(bytes, "a batch of this size")
}
