//! Runs the real binary in scratch folders. There is one module per command or concern.

mod bench;
mod bench_kernel;
mod compare;
mod conventions;
mod corpora;
mod deadline;
mod doctor;
mod eval;
mod examples;
mod export;
mod folders;
#[cfg(unix)]
mod full_disk;
mod general;
mod generate;
mod ids;
mod import;
mod info;
mod job;
mod likelihood;
mod model_folder;
mod optimizers;
mod prepare;
mod prose;
mod real_files;
mod rescore;
mod resume;
mod runs;
mod samples;
mod score;
mod scratch;
mod settings;
#[cfg(unix)]
mod signals;
mod tensorboard;
mod train;
