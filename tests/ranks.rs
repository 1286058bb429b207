//! `gcnn train` on GPUs, as real processes: two ranks under each launcher, signals, a dead rank, `--accumulate`, and a
//! GPU that is too small.
//!
//! A test that lacks its GPUs or torchrun is ignored, or fails if `GCNN_REQUIRE_CUDA=1`.

#[expect(dead_code, reason = "the command line's own tests use the rest")]
#[path = "cli/runs.rs"]
mod runs;
#[expect(dead_code, reason = "the command line's own tests use the rest")]
#[path = "cli/scratch.rs"]
mod scratch;

use std::env;
use std::process::{Child, Command, ExitCode, Stdio};

use libtest_mimic::{Arguments, Completion, Trial};
use runs::{await_a_step, metrics};
use scratch::{Outcome, Scratch, assert_close};
use serde_json::{Value, json};

/// The embedding has several slabs, so that ranks touch different ones.
const COMMON: &str =
    "--preset small --embed 128 --batch-tokens 48 --lr 0.5 --momentum 0.5 --clip 1 --log-every 1 --json";
const GCNN: &str = "--layers [(32,3)]*2 --window 16";
const LSTM: &str = "--lstm 32 --window 8";
/// In bf16, for a loss near 5 and a gradient's norm.
const ROUNDING: f64 = 0.01;

const TESTS: [(&str, Needs, fn()); 17] = [
    ("accumulated_passes_follow_one_pass", Needs::OneGpu, accumulated_passes_follow_one_pass),
    ("what_cannot_fit_is_refused", Needs::OneGpu, what_cannot_fit_is_refused),
    ("missing_gpus_and_nccl_are_named", Needs::TwoGpus, missing_gpus_and_nccl_are_named),
    ("torchrun_follows_one_rank", Needs::Torchrun, torchrun_follows_one_rank),
    ("srun_with_one_visible_gpu_each", Needs::TwoGpus, srun_with_one_visible_gpu_each),
    ("ranks_that_see_one_gpu_get_advice", Needs::OneGpu, ranks_that_see_one_gpu_get_advice),
    ("a_rank_without_tokens_takes_part", Needs::TwoGpus, a_rank_without_tokens_takes_part),
    ("a_tied_embedding_is_summed_once", Needs::TwoGpus, a_tied_embedding_is_summed_once),
    ("muon_on_two_ranks_follows_one", Needs::TwoGpus, muon_on_two_ranks_follows_one),
    ("ranks_agree_on_the_steps_that_fit_a_time", Needs::TwoGpus, ranks_agree_on_the_steps_that_fit_a_time),
    ("lanes_resume_on_any_number_of_gpus", Needs::TwoGpus, lanes_resume_on_any_number_of_gpus),
    ("a_signal_to_one_rank_saves_all", Needs::TwoGpus, a_signal_to_one_rank_saves_all),
    ("a_dead_rank_ends_the_other", Needs::TwoGpus, a_dead_rank_ends_the_other),
    ("a_collective_that_hangs_ends_the_job", Needs::Simulator, a_collective_that_hangs_ends_the_job),
    ("children_end_with_their_parent", Needs::TwoGpus, children_end_with_their_parent),
    ("ranks_with_other_flags_are_refused", Needs::TwoGpus, ranks_with_other_flags_are_refused),
    ("ranks_skip_steps_together", Needs::TwoGpus, ranks_skip_steps_together),
];

#[derive(Clone, Copy)]
enum Needs {
    OneGpu,
    TwoGpus,
    Torchrun,
    /// Only it can be told to hang.
    Simulator,
}

fn main() -> ExitCode {
    let arguments = Arguments::from_args();
    let open = |index: usize| {
        let mut options = gcnn::Options::default();
        options.device = gcnn::Device::Cuda(index);
        let mut tape = gcnn::Tape::new(4).unwrap();
        let x = tape.embed("embedding", 4).unwrap();
        let engine = gcnn::Engine::new(tape.softmax("output", x).unwrap(), &options);
        engine.map(|engine| engine.device_name().to_owned()).map_err(|error| error.to_string())
    };
    let is_real = open(0).is_ok_and(|name| !name.starts_with("ptxsim"));
    let [first, second] = [0, 1].map(|index| open(index).err());
    let has_torchrun =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|path| path.join("torchrun").exists());
    let is_required = env::var("GCNN_REQUIRE_CUDA").is_ok_and(|value| value == "1");
    let trials = TESTS.map(|(name, needs, test)| {
        let lack = match needs {
            Needs::OneGpu => first.clone(),
            Needs::TwoGpus | Needs::Simulator => second.clone(),
            Needs::Torchrun => second.clone().or((!has_torchrun).then(|| "torchrun is not on the PATH".into())),
        };
        Trial::ignorable_test(name, move || match lack {
            _ if is_real && matches!(needs, Needs::Simulator) => Ok(Completion::ignored_with("needs the simulator")),
            Some(reason) if is_required => Err(format!("GCNN_REQUIRE_CUDA=1, but {reason}").into()),
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => {
                test();
                Ok(Completion::Completed)
            }
        })
    });
    libtest_mimic::run(&arguments, trials.into()).exit_code()
}

fn corpus() -> Scratch {
    let word =
        |index: usize| format!("w{} ", if index.is_multiple_of(3) { index * 7 % 300 } else { index * index % 11 });
    let line = |index: usize| (0..2 + index % 9).map(|place| word(index * 5 + place)).collect::<String>() + "\n";
    let scratch = Scratch::new();
    scratch.write("text/train.txt", (0..200).map(line).collect::<String>());
    scratch.write("text/valid.txt", (200..209).map(line).collect::<String>());
    scratch
}

fn command(scratch: &Scratch, run: &str, flags: &str) -> Command {
    let cutoffs = if flags.contains("--tied") { "20,40" } else { "40" };
    on_gpus(scratch, &format!("train text --out {run} {COMMON} --cutoffs {cutoffs} {flags}"))
}

fn on_gpus(scratch: &Scratch, arguments: &str) -> Command {
    let mut command = scratch.command(arguments);
    match env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(devices) => command.env("CUDA_VISIBLE_DEVICES", devices),
        None => command.env_remove("CUDA_VISIBLE_DEVICES"),
    };
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Waits for the process, and for any that have inherited its output.
fn finish(child: Child) -> Outcome {
    child.wait_with_output().unwrap().into()
}

fn train(scratch: &Scratch, run: &str, flags: &str) -> Outcome {
    finish(command(scratch, run, flags).spawn().unwrap())
}

/// One of two tasks as `srun --gpus-per-task 1` starts them, without `MASTER_ADDR`.
fn srun(scratch: &Scratch, run: &str, flags: &str, rank: usize) -> Child {
    srun_on(scratch, run, flags, rank, rank)
}

fn srun_on(scratch: &Scratch, run: &str, flags: &str, rank: usize, gpu: usize) -> Child {
    let devices = env::var("CUDA_VISIBLE_DEVICES").unwrap_or("0,1".into());
    let mut command = command(scratch, run, flags);
    command.envs([("SLURM_JOB_ID", "9"), ("SLURM_STEP_ID", "0"), ("SLURM_NTASKS", "2"), ("SLURM_NNODES", "1")]);
    command.envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, rank.to_string())));
    command.env("CUDA_VISIBLE_DEVICES", devices.split(',').nth(gpu).unwrap()).env_remove("MASTER_ADDR");
    command.spawn().unwrap()
}

/// Each step's loss and gradient norm, and each validation's loss.
fn curve(scratch: &Scratch, run: &str) -> Value {
    let numbers = |line: Value| ["loss", "grad_norm", "valid_loss"].map(|key| line.get(key).cloned());
    metrics(scratch, run).into_iter().map(|line| numbers(line).into_iter().flatten().collect::<Value>()).collect()
}

#[track_caller]
fn assert_follows_one_rank(scratch: &Scratch, run: &str, flags: &str) {
    if !scratch.path("alone").exists() {
        train(scratch, "alone", &format!("{flags} --device cuda")).succeeded();
    }
    assert_close(&curve(scratch, run), &curve(scratch, "alone"), ROUNDING);
}

#[track_caller]
fn assert_two_equal_ranks(outcome: Outcome) -> Value {
    let record = outcome.record();
    assert!(matches!(&record["rank_weights"].as_array().unwrap()[..], [first, second] if first == second), "{record}");
    record
}

fn accumulated_passes_follow_one_pass() {
    // A bottleneck block with a tail that is not narrow, and lanes that do not divide evenly.
    for (shape, passes) in [("--layers [(16,1,0),(16,3,0),(576,1,3)] --window 48", 2), (GCNN, 5), (LSTM, 4)] {
        let scratch = corpus();
        let flags = format!("{shape} --steps 3");
        train(&scratch, "parts", &format!("{flags} --device cuda --accumulate {passes}")).succeeded();
        assert_follows_one_rank(&scratch, "parts", &flags);
    }
}

/// Two runs of two steps also show that the device's count of updates is restored.
fn muon_on_two_ranks_follows_one() {
    let scratch = corpus();
    let run = |out: &str, flags: &str| {
        let shape =
            "--preset small --embed 32 --layers [P(32,3)] --cutoffs 40 --window 16 --batch-tokens 96 --valid-every 2";
        let arguments =
            format!("train text --out {out} {shape} --optimizer muon --warmup 0 --log-every 1 --json {flags}");
        finish(on_gpus(&scratch, &arguments).spawn().unwrap())
    };
    run("alone", "--device cuda --steps 4").succeeded();
    assert_two_equal_ranks(run("both", "--gpus 2 --steps 4"));
    assert_close(&curve(&scratch, "both"), &curve(&scratch, "alone"), ROUNDING);
    run("parts", "--device cuda --steps 2").succeeded();
    run("parts", "--device cuda --steps 4 --resume").succeeded();
    runs::assert_same_run(&scratch, ["alone", "parts"]);
}

fn ranks_agree_on_the_steps_that_fit_a_time() {
    let scratch = corpus();
    let summary = assert_two_equal_ranks(train(&scratch, "run", &format!("{GCNN} --gpus 2 --time 1s")));
    assert_eq!(summary["steps"], scratch.json("run/recipe.json")["recipe"]["steps"]);
}

fn what_cannot_fit_is_refused() {
    let scratch = corpus();
    scratch.write("text/train.txt", "a b c d e f g\n".repeat(250_000));
    let run = |flags: &str| {
        let mut command = on_gpus(&scratch, &format!("train text --out run --device cuda {flags}"));
        finish(command.spawn().unwrap()).refused("MB of memory, and the GPU has")
    };
    run("--layers [(2048,1)]*40 --batch-tokens 2000000").refused("use --accumulate");
    run("--layers [(16384,8)]*40").refused("make the model smaller");
    assert!(!scratch.path("run").exists());
}

fn missing_gpus_and_nccl_are_named() {
    let scratch = corpus();
    train(&scratch, "run", "--gpus 999").refused("that the driver shows, not 999");
    let child = command(&scratch, "run", "--gpus 2").env("GCNN_NCCL", scratch.path("absent.so")).spawn().unwrap();
    finish(child).refused("absent.so cannot be loaded").refused("the copy that PyTorch installs");
    assert!(!scratch.path("run").exists());
}

fn torchrun_follows_one_rank() {
    let scratch = corpus();
    let flags = format!("{GCNN} --steps 12 --valid-every 4");
    let gcnn = command(&scratch, "run", &flags);
    let mut torchrun = Command::new("torchrun");
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    torchrun.args(["--master-addr", "127.0.0.1", "--master-port", &port, "--nproc-per-node", "2", "--no-python"]);
    torchrun.arg(gcnn.get_program()).args(gcnn.get_args()).current_dir(scratch.path(""));
    assert_two_equal_ranks(finish(torchrun.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()));
    assert_follows_one_rank(&scratch, "run", &flags);
}

fn srun_with_one_visible_gpu_each() {
    let scratch = corpus();
    let flags = "--layers [(32,3)]*2 --mode sentence --steps 4";
    let [second, first] =
        [1, 0].map(|rank| srun(&scratch, "run", &format!("{flags} --accumulate 2"), rank)).map(finish);
    assert_eq!(second.succeeded().stdout, "");
    assert_two_equal_ranks(first);
    assert_follows_one_rank(&scratch, "run", flags);
}

/// Giving both ranks the same GPU is a way to make NCCL fail on any machine.
fn ranks_that_see_one_gpu_get_advice() {
    let scratch = corpus();
    for outcome in [0, 1].map(|rank| srun_on(&scratch, "run", GCNN, rank, 0)).map(finish) {
        outcome.refused("--gpu-bind=none");
    }
}

fn a_rank_without_tokens_takes_part() {
    // One lane, and one line to validate on.
    let scratch = corpus();
    let flags = "--lstm 32 --window 48 --steps 2";
    scratch.write("text/valid.txt", "w1 w4 w9\n");
    assert_two_equal_ranks(train(&scratch, "run", &format!("{flags} --gpus 2")));
    assert_follows_one_rank(&scratch, "run", flags);
}

/// The softmax writes the table's gradient first and the lookup last, so it belongs in the last bucket.
fn a_tied_embedding_is_summed_once() {
    let scratch = corpus();
    let flags = "--layers [R(32,2)]*2 --window 16 --tied --steps 3";
    assert_two_equal_ranks(train(&scratch, "run", &format!("{flags} --gpus 2 --accumulate 2")));
    assert_follows_one_rank(&scratch, "run", flags);
}

fn lanes_resume_on_any_number_of_gpus() {
    let scratch = corpus();
    let flags = format!("{LSTM} --valid-every 2");
    for (steps, gpus) in [(2, 2), (4, 1), (6, 2)] {
        let record = train(&scratch, "run", &format!("{flags} --steps {steps} --gpus {gpus} --resume")).record();
        assert_eq!(record["resumed_from"].as_u64().unwrap_or(0), steps - 2);
    }
    assert_follows_one_rank(&scratch, "run", &format!("{flags} --steps 6"));
}

fn a_signal_to_one_rank_saves_all() {
    let scratch = corpus();
    let mut ranks = [0, 1].map(|rank| srun(&scratch, "run", &format!("{LSTM} --steps 1000000"), rank));
    await_a_step(&scratch, "run", &mut ranks[0]);
    Command::new("sh").args(["-c", &format!("kill -TERM {}", ranks[1].id())]).status().unwrap();
    let [first, second] = ranks.map(finish);
    assert_eq!([first.code, second.code], [Some(143); 2], "{first:?} {second:?}");

    let step = serde_json::from_str::<Value>(&first.stdout).unwrap()["steps"].as_u64().unwrap();
    let flags = format!("{LSTM} --steps {} --gpus 2 --resume", step + 2);
    let [resumed, whole] = ["run", "whole"].map(|run| assert_two_equal_ranks(train(&scratch, run, &flags)));
    assert_eq!((&resumed["resumed_from"], &resumed["rank_weights"]), (&json!(step), &whole["rank_weights"]));
}

fn a_dead_rank_ends_the_other() {
    for dead in [0, 1] {
        let scratch = corpus();
        let mut ranks = [0, 1].map(|rank| srun(&scratch, "run", &format!("{GCNN} --steps 1000000"), rank));
        await_a_step(&scratch, "run", &mut ranks[0]);
        ranks[dead].kill().unwrap();
        let survivor = ranks.map(finish).into_iter().nth(1 - dead).unwrap();
        survivor.refused(&format!("rank {dead} has ended unexpectedly"));
    }
}

fn a_collective_that_hangs_ends_the_job() {
    let scratch = corpus();
    let flags = format!("{GCNN} --gpus 2 --steps 12 --valid-every 2 --resume");
    let mut hanging = command(&scratch, "run", &flags);
    hanging.envs([("PTXSIM_NCCL_HANG", "50"), ("GCNN_COLLECTIVE_TIMEOUT", "3")]);
    finish(hanging.spawn().unwrap()).refused("has waited 3 seconds for NCCL");
    let [resumed, whole] = ["run", "whole"].map(|run| assert_two_equal_ranks(train(&scratch, run, &flags)));
    assert!(resumed["resumed_from"].as_u64().is_some_and(|step| step > 0), "{resumed}");
    assert_eq!(resumed["rank_weights"], whole["rank_weights"]);
}

fn children_end_with_their_parent() {
    let scratch = corpus();
    let mut parent = command(&scratch, "run", &format!("{GCNN} --steps 1000000 --gpus 2")).spawn().unwrap();
    await_a_step(&scratch, "run", &mut parent);
    parent.kill().unwrap();
    let outcome = finish(parent);
    assert!(outcome.stderr.contains("error: rank 0 has ended unexpectedly"), "{outcome:?}");
}

fn ranks_with_other_flags_are_refused() {
    let scratch = corpus();
    for outcome in [0, 1].map(|rank| srun(&scratch, "run", &format!("{GCNN} --seed {rank}"), rank)).map(finish) {
        outcome.refused("ranks 0 and 1 differ");
    }
    assert!(!scratch.path("run").exists());
}

fn ranks_skip_steps_together() {
    // One line has a word whose vector is not finite, so one pass of one rank meets it in each epoch. It is not in
    // the first batch, by which the weights are judged.
    let scratch = Scratch::new();
    let plain = "a b a b a b a\n";
    scratch.write("text/train.txt", plain.repeat(100) + "a bad a a a a a\n" + &plain.repeat(283));
    scratch
        .run(&format!("train text --out start --preset small {GCNN} --embed 8 --cutoffs none --steps 1"))
        .succeeded();
    let mut options = gcnn::Options::default();
    options.device = gcnn::Device::Cpu;
    let mut model = gcnn::Model::load(scratch.path("start"), &options).unwrap();
    let table = model.engine().parameter("decoder.embed_tokens.weight").unwrap();
    let mut values = table.values().to_vec();
    *values.last_mut().unwrap() = f32::NAN;
    let table = gcnn::Array::new(table.shape(), values).unwrap();
    model.engine().set_parameter("decoder.embed_tokens.weight", &table).unwrap();
    model.save(scratch.path("broken")).unwrap();

    let flags = "--init broken --mode sentence --batch-tokens 1024 --epochs 2 --gpus 2 --accumulate 2 --json";
    let record = assert_two_equal_ranks(finish(on_gpus(&scratch, &format!("train text {flags}")).spawn().unwrap()));
    assert_eq!([&record["steps"], &record["skipped_steps"]], [6, 2]);
}
