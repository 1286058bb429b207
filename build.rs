//! Compiles each file in `kernels/` to a fatbin, and writes the table that embeds them. Without nvcc the table is empty
//! and the build is CPU-only. It also names the commit, for benchmarks' records.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::sync::Mutex;
use std::{env, fs, thread};

/// The kinds of card that get machine code, oldest first. Each serves the later cards up to the next.
const ARCHITECTURES: [Architecture; 5] = [
    Architecture { capability: 75, code: "75", ptx: "75", oldest_nvcc: 12_000 },
    Architecture { capability: 80, code: "80", ptx: "80", oldest_nvcc: 12_000 },
    Architecture { capability: 90, code: "90a", ptx: "90a", oldest_nvcc: 12_000 },
    // Without Hopper's own instructions, this PTX has the portable kernels and dependent launch.
    Architecture { capability: 100, code: "100", ptx: "90", oldest_nvcc: 12_080 },
    Architecture { capability: 120, code: "120", ptx: "90", oldest_nvcc: 12_080 },
];
/// It limits the build to the code for some compute capabilities.
const CARDS_VARIABLE: &str = "GCNN_CUDA_ARCH";
/// What the product is built from. A change to any of them marks the commit as modified.
const SOURCES: [&str; 5] = ["kernels", "src", "build.rs", "Cargo.toml", "Cargo.lock"];

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone, Copy, PartialEq)]
struct Architecture {
    /// 10 · major + minor.
    capability: u32,
    code: &'static str,
    ptx: &'static str,
    oldest_nvcc: u32,
}

fn main() -> ExitCode {
    println!("cargo::rustc-check-cfg=cfg(cuda)");
    println!("cargo::rerun-if-changed=kernels");
    for variable in ["NVCC", "CUDA_HOME", "CUDA_PATH", "GCNN_REQUIRE_CUDA", CARDS_VARIABLE] {
        println!("cargo::rerun-if-env-changed={variable}");
    }
    println!("cargo::rustc-env=GCNN_COMMIT={}", commit().unwrap_or_default());
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}\nSet NVCC to the nvcc of CUDA 12 or 13, or to nothing for a CPU-only build.");
            ExitCode::FAILURE
        }
    }
}

/// `None` outside a checkout. Sources that were unpacked inside another project's checkout must not take its commit.
fn commit() -> Option<String> {
    let git = |arguments: &[&str]| {
        let output = Command::new("git").arg("--no-optional-locks").args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    if !Path::new(".git").exists() {
        return None;
    }
    // The log of HEAD grows with every commit and every checkout.
    let log = git(&["rev-parse", "--git-path", "logs/HEAD"])?;
    for watched in SOURCES.into_iter().chain([log.as_str()]).filter(|path| Path::new(path).exists()) {
        println!("cargo::rerun-if-changed={watched}");
    }
    let hash = git(&["rev-parse", "--short=12", "HEAD"])?;
    let changes = git(&[&["status", "--porcelain", "--"][..], &SOURCES].concat())?;
    Some(if changes.is_empty() { hash } else { format!("{hash}-modified") })
}

fn build() -> Result<()> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let nvcc = match Nvcc::find() {
        Ok(nvcc) => Some(nvcc),
        Err(reason) if env::var("GCNN_REQUIRE_CUDA").is_ok_and(|value| value == "1") => {
            return Err(format!("GCNN_REQUIRE_CUDA is set, but {reason}").into());
        }
        Err(reason) => {
            println!("cargo::warning=building for the CPU only: {reason}");
            None
        }
    };
    let mut table = String::new();
    let mut architectures = String::new();
    let mut all_inputs = DefaultHasher::new();
    if let Some(nvcc) = &nvcc {
        let chosen = nvcc.architectures()?;
        let flags = nvcc.flags(&chosen);
        let units = units(nvcc, &flags)?;
        compile_all(&units, |unit| compile(nvcc, &flags, unit, &out))?;
        for Unit { name, inputs, .. } in &units {
            let fatbin = out.join(format!("{name}.fatbin"));
            table += &format!("({name:?}, &Aligned(*include_bytes!({fatbin:?}))),\n");
            inputs.hash(&mut all_inputs);
        }
        architectures = chosen.iter().map(|each| format!("sm_{}", each.code)).collect::<Vec<_>>().join(", ");
        println!("cargo::rustc-cfg=cuda");
    }
    let Nvcc { path, version } = nvcc.unwrap_or_default();
    println!("cargo::rustc-env=GCNN_ARCHITECTURES={architectures}");
    println!("cargo::rustc-env=GCNN_NVCC={}", path.display());
    println!("cargo::rustc-env=GCNN_NVCC_VERSION={version}");
    println!("cargo::rustc-env=GCNN_KERNELS_HASH={:016x}", all_inputs.finish());
    Ok(fs::write(out.join("fatbins.rs"), format!("&[\n{table}]\n"))?)
}

#[derive(Default)]
struct Nvcc {
    path: PathBuf,
    /// As the driver counts: 1000 · major + 10 · minor. It is 0 if the compiler did not say.
    version: u32,
}

impl Nvcc {
    /// An nvcc that the user named is used as it is. One that is merely found is skipped if it is too old.
    fn find() -> std::result::Result<Nvcc, &'static str> {
        if let Some(named) = env::var_os("NVCC") {
            return if named.is_empty() { Err("NVCC is empty") } else { Ok(Nvcc::at(named.into())) };
        }
        let homes = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(env::var_os);
        let candidates = homes
            .map(|home| Path::new(&home).join("bin/nvcc"))
            .chain(["nvcc", "/usr/local/cuda/bin/nvcc"].map(PathBuf::from));
        candidates.map(Nvcc::at).find(|nvcc| nvcc.version >= 12_000).ok_or("no nvcc of CUDA 12 or later was found")
    }

    fn at(path: PathBuf) -> Nvcc {
        let version = || {
            let banner = String::from_utf8(Command::new(&path).arg("--version").output().ok()?.stdout).ok()?;
            let (major, minor) = banner.split("release ").nth(1)?.split(',').next()?.split_once('.')?;
            Some(1000 * major.parse::<u32>().ok()? + 10 * minor.parse::<u32>().ok()?)
        };
        Nvcc { version: version().unwrap_or(0), path }
    }

    /// All that this compiler has, or those that serve the cards which the user has named.
    fn architectures(&self) -> Result<Vec<Architecture>> {
        let mut known = ARCHITECTURES.to_vec();
        known.retain(|each| each.oldest_nvcc <= self.version.max(12_000));
        let cards = env::var(CARDS_VARIABLE).unwrap_or_default();
        let serving = |card: &str| {
            let capability: u32 = card.trim_start_matches("sm_").trim_end_matches('a').replace('.', "").parse().ok()?;
            // Hopper's code runs on Hopper alone.
            let runs = |each: &Architecture| each.capability != 90 || capability == 90;
            known.iter().copied().rfind(|each| each.capability <= capability && runs(each))
        };
        let refusal =
            || format!("{CARDS_VARIABLE} takes compute capabilities from 7.5 on, such as 7.5,8.9: not {cards:?}");
        let named = cards.split([',', ';', ' ', '\n']).filter(|card| !card.is_empty());
        let wanted = named.map(serving).collect::<Option<Vec<_>>>().ok_or_else(refusal)?;
        known.retain(|each| wanted.is_empty() || wanted.contains(each));
        Ok(known)
    }

    fn flags(&self, architectures: &[Architecture]) -> Vec<String> {
        let mut flags =
            ["-fatbin", "-std=c++17", "-O3", "-Xptxas=-v", "-Xfatbin=-compress-all"].map(String::from).to_vec();
        for alike in architectures.chunk_by(|a, b| a.ptx == b.ptx) {
            let codes: String = alike.iter().map(|each| format!("sm_{},", each.code)).collect();
            flags.push(format!("-gencode=arch=compute_{0},code=[{codes}compute_{0}]", alike[0].ptx));
        }
        // With line numbers, the ptxas of CUDA 12.0 crashes on some of Hopper's kernels.
        if self.version != 12_000 {
            flags.push("-lineinfo".into());
        }
        flags
    }
}

/// One `.cu` file.
struct Unit {
    name: String,
    source: PathBuf,
    /// A hash of all that its fatbin depends on.
    inputs: u64,
}

fn units(nvcc: &Nvcc, flags: &[String]) -> Result<Vec<Unit>> {
    let mut sources = fs::read_dir("kernels")?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    sources.retain(|path| path.extension().is_some_and(|extension| extension == "cu"));
    sources.sort();
    let unit = |source: PathBuf| {
        let mut hasher = DefaultHasher::new();
        (nvcc.version, flags).hash(&mut hasher);
        hash_with_headers(&source, &mut Vec::new(), &mut hasher)?;
        let name = source.file_stem().unwrap_or_default().to_string_lossy().into_owned();
        Ok(Unit { name, source, inputs: hasher.finish() })
    };
    sources.into_iter().map(unit).collect()
}

fn hash_with_headers(file: &Path, seen: &mut Vec<PathBuf>, hasher: &mut DefaultHasher) -> Result<()> {
    let path = file.canonicalize().map_err(|error| format!("cannot read {}: {error}", file.display()))?;
    if seen.contains(&path) {
        return Ok(());
    }
    let text = fs::read_to_string(&path)?;
    text.hash(hasher);
    seen.push(path);
    let includes = text.lines().filter_map(|line| line.trim_start().strip_prefix("#include \"")?.split('"').next());
    includes.into_iter().try_for_each(|header| hash_with_headers(&file.with_file_name(header), seen, hasher))
}

fn compile_all(units: &[Unit], compile: impl Fn(&Unit) -> Result<()> + Sync) -> Result<()> {
    let queue = Mutex::new(units.iter());
    let next = || queue.lock().expect("no worker panics").next();
    let jobs = env::var("NUM_JOBS")?.parse::<usize>()?.min(units.len());
    thread::scope(|scope| {
        let work = || std::iter::from_fn(next).try_for_each(&compile);
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().expect("no worker panics"))
    })
}

/// Compiles a unit unless its inputs are those of last time, since this script runs again after every edit and commit.
/// It leaves ptxas's report beside the fatbin, for `tests/machine_code.rs`.
fn compile(nvcc: &Nvcc, flags: &[String], unit: &Unit, out: &Path) -> Result<()> {
    let output_file = |extension: &str| out.join(format!("{}.{extension}", unit.name));
    let stamp = output_file("inputs");
    if fs::read_to_string(&stamp).is_ok_and(|inputs| inputs == unit.inputs.to_string()) {
        return Ok(());
    }
    // An interrupted compilation must not leave the old stamp beside half a fatbin.
    fs::write(&stamp, "")?;
    let mut command = Command::new(&nvcc.path);
    command.args(flags).arg(&unit.source).arg("-o").arg(output_file("fatbin"));
    let output = command.output().map_err(|error| format!("cannot run {}: {error}", nvcc.path.display()))?;
    let report = String::from_utf8_lossy(&output.stderr);
    if !output.status.success() {
        let printed = String::from_utf8_lossy(&output.stdout);
        return Err(format!("nvcc failed on {}:\n{printed}{report}", unit.source.display()).into());
    }
    fs::write(output_file("log"), report.as_bytes())?;
    Ok(fs::write(stamp, unit.inputs.to_string())?)
}
