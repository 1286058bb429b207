use std::fs;
use std::io::Read;
use std::net::{Shutdown, TcpListener};
use std::path::Path;

use super::launch::Origin;
use super::*;

const TORCHRUN: &str = "RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 MASTER_ADDR=first MASTER_PORT=29500";
const SBATCH: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=16 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NNODES=2";
const SRUN: &str = "SLURM_JOB_ID=7 SLURM_NTASKS=16 SLURM_PROCID=11 SLURM_LOCALID=3 SLURM_NNODES=2 SLURM_STEP_ID=0";

fn read(gpus: Option<usize>, environment: &str) -> Result<Option<Launch>> {
    let pairs = || environment.split(' ').filter_map(|pair| pair.split_once('='));
    Launch::read(gpus, &|name| pairs().rfind(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
}

fn place(gpus: Option<usize>, environment: &str) -> Option<[usize; 3]> {
    read(gpus, environment).unwrap().map(|launch| [launch.rank, launch.size, launch.local_rank])
}

#[test]
fn each_launcher_gives_a_place() {
    assert_eq!(place(None, ""), None);
    assert_eq!(place(None, TORCHRUN), Some([5, 8, 1]));
    assert_eq!(place(None, SRUN), Some([11, 16, 3]));
    assert_eq!(place(None, &format!("{SRUN} SLURM_STEP_NUM_TASKS=12")), Some([11, 12, 3]));
    assert_eq!(place(None, &format!("{SRUN} {TORCHRUN}")), Some([5, 8, 1]));
    assert_eq!(place(Some(4), &format!("{SRUN} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1")), Some([0, 4, 0]));
}

#[test]
fn slurm_without_srun_is_one_rank() {
    assert_eq!(place(None, SBATCH), None);
    assert_eq!(place(None, &format!("{SBATCH} SLURM_STEP_ID=4294967290")), None);
    assert_eq!(place(Some(8), SBATCH), Some([0, 8, 0]));
}

#[test]
fn rank_0_is_reached_by_loopback_or_master_addr_or_its_name() {
    let host = |environment: &str| match read(None, environment).unwrap().unwrap().origin {
        Origin::Launcher { host, .. } => host,
        other => panic!("{other:?}"),
    };
    assert_eq!(host(TORCHRUN).unwrap(), "first");
    assert_eq!(host(&format!("{TORCHRUN} LOCAL_WORLD_SIZE=8")).unwrap(), "127.0.0.1");
    assert_eq!(host(&format!("{SRUN} SLURM_STEP_NUM_NODES=1")).unwrap(), "127.0.0.1");
    assert_eq!(host(SRUN), None);
}

#[test]
fn a_task_that_sees_one_gpu_takes_it() {
    let launch = read(None, SRUN).unwrap().unwrap();
    assert_eq!([1, 8].map(|visible| launch.gpu(visible).unwrap()), [0, 3]);
    let error = read(Some(2), "").unwrap().unwrap().gpu(1).unwrap_err();
    assert_eq!(error.to_string(), "training: gpus must be at most the 1 that the driver shows, not 2");
}

#[test]
fn an_environment_that_makes_no_sense_is_refused() {
    for (gpus, environment, cause) in [
        (None, "RANK=2 WORLD_SIZE=2", "rank 2 of only 2"),
        (None, "RANK=first WORLD_SIZE=2", "RANK is \"first\""),
        (None, "SLURM_STEP_ID=0", "no SLURM_PROCID"),
        (Some(8), TORCHRUN, "gpus cannot be used here"),
    ] {
        let error = read(gpus, environment).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

fn meet(folder: &Path, rank: usize) -> Arc<Team> {
    let origin = Origin::Launcher { job: "job".into(), host: Some("127.0.0.1".into()), is_local: true };
    Launch { rank, size: 3, local_rank: rank, origin }.meet(folder, None).unwrap()
}

/// Each of three ranks' results.
fn on_three_ranks<T: Send>(work: impl Fn(&Team) -> T + Sync) -> [T; 3] {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let work = &work;
    thread::scope(|scope| {
        [0, 1, 2].map(|rank| scope.spawn(move || work(&meet(folder, rank)))).map(|rank| rank.join().unwrap())
    })
}

#[test]
fn an_invitation_of_another_version_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let newer = json!({"version": 2, "host": "127.0.0.1", "port": listener.local_addr().unwrap().port(), "secret": 1});
    let launch = Launch { rank: 1, size: 2, local_rank: 1, origin: Origin::Child { invitation: newer.to_string() } };
    let error = launch.meet(folder.path(), None).err().unwrap().to_string();
    assert!(error.contains("another version of gcnn"), "{error}");
}

#[test]
fn an_invitation_from_an_earlier_start_misleads_nobody() {
    let folder = tempfile::tempdir().unwrap();
    let stranger = TcpListener::bind("127.0.0.1:0").unwrap();
    let stale = json!({"version": 1, "host": "127.0.0.1", "port": stranger.local_addr().unwrap().port(), "secret": 1});
    fs::write(meeting::invitation_path(folder.path(), "job"), stale.to_string()).unwrap();
    let gather = |rank| {
        let team = meet(folder.path(), rank);
        let all = team.exchange(10 * rank).unwrap();
        team.finish();
        all
    };
    thread::scope(|scope| {
        let early = scope.spawn(|| gather(2));
        // Another job has the old port by now, and answers in its own name.
        let mut visitor = stranger.accept().unwrap().0;
        visitor.write_all(b"{\"secret\":2,\"rank\":0,\"size\":3}\n").unwrap();
        visitor.read_to_end(&mut Vec::new()).unwrap();
        let ranks = [early, scope.spawn(|| gather(0)), scope.spawn(|| gather(1))];
        assert_eq!(ranks.map(|rank| rank.join().unwrap()), [[0, 10, 20]; 3]);
    });
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[test]
fn a_failure_reaches_every_rank_with_its_cause() {
    let errors = on_three_ranks(|team| {
        let error = if team.rank == 2 { Error::Invalid("no data".into()) } else { team.exchange(0).unwrap_err() };
        team.fail(error).to_string()
    });
    assert_eq!(errors, ["rank 2 failed: no data", "rank 2 failed: no data", "no data"]);
}

#[test]
fn a_rank_that_vanishes_is_named_to_all() {
    let errors = on_three_ranks(|team| {
        if team.rank == 1 {
            lock(&team.links[0].stream).shutdown(Shutdown::Both).unwrap();
        }
        team.fail(team.exchange(0).unwrap_err()).to_string()
    });
    assert!([0, 2].iter().all(|&rank| errors[rank].starts_with("rank 1 has ended unexpectedly")), "{errors:?}");
}
