//! The sequencer's thread topology, as data: which pipeline stages exist, and the core of each.

use std::fmt;

use embarcadero_protocol::{Error, Result};

use crate::settings::{ResolvedSettings, TopologyShape, TuningProfile};

/// By the model in `docs/performance.md`, this many collectors and shards keep the GOI writer busy,
/// and more add nothing.
const MAX_AUTO_COLLECTORS: usize = 2;
const MAX_AUTO_SHARDS: usize = 3;
/// Sharding makes every batch cross between cores twice more, and pays only from tens of millions
/// of batches a second. So "auto" chooses it only with this many cores to spare.
const CORES_FOR_SHARDING: usize = 8;
/// With at most this many cores, the threads of a sequencer, a broker, the journal and a client
/// would take cores from each other.
const MAX_CORES_FOR_SHARING: usize = 4;

/// A stage of the ordering pipeline, which one agent runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PipelineStage {
    /// Collector, shard and GOI writer, calling each other directly.
    Fused,
    Collector(usize),
    Shard(usize),
    Writer,
}

/// One pinned thread, which steps its agents in turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PinnedThreadPlan {
    pub core: usize,
    pub stages: Vec<PipelineStage>,
}

/// The stages of a sequencer, and their assignment to pinned threads.
#[derive(Clone, Debug)]
pub struct SequencerTopology {
    pub shape: TopologyShape,
    pub collectors: usize,
    pub shards: usize,
    pub threads: Vec<PinnedThreadPlan>,
    /// True if a busy broker of the same process steps the sequencer in place of its thread.
    pub is_shared_with_brokers: bool,
}

impl SequencerTopology {
    /// The cores for the threads that must keep off the sequencer's. If there are none, such threads
    /// may run on any core.
    pub(crate) fn spare_cores(&self, settings: &ResolvedSettings) -> Vec<usize> {
        let mut cores = Vec::new();
        if settings.profile == crate::settings::TuningProfile::Dedicated {
            cores = embarcadero_io::cores::allowed();
            cores.retain(|&candidate| !self.uses_core(candidate));
        }
        cores
    }

    /// Chooses a topology for a process that may use the cores `allowed`. Explicit settings come
    /// first, and the number of cores decides whatever is "auto".
    pub fn plan(settings: &ResolvedSettings, allowed: &[usize]) -> Result<Self> {
        let cores = settings.cores.as_ref().map_or(allowed, |cores| &cores.0);
        let is_usable =
            |core| allowed.contains(core) || embarcadero_io::cores::isolated().contains(core);
        if cores.is_empty() || !cores.iter().all(is_usable) {
            let why = format!("cannot use the cores {cores:?}: this process may use {allowed:?}");
            return Err(Error::invalid(why).with_help("change sequencer.cores, or the cpuset"));
        }
        let collectors = settings.collectors.map(|count| count.0 as usize);
        let shards = settings.shards.map(|count| count.0 as usize);
        // A cgroup's quota pauses all threads at once, so cores beyond the quota are of no use.
        let quota = settings
            .process
            .cpu_quota
            .map_or(usize::MAX, |quota| (quota as usize).max(1));
        let mut usable = cores.len();
        let mut spare = usable.min(quota);
        if settings.cores.is_none() {
            // Unless cores are named for the sequencer, half are left to publishers and brokers.
            usable = spare;
            spare /= 2;
        }
        let shape = match (settings.topology, collectors.max(shards)) {
            (Some(TopologyShape::Fused), Some(2..)) => {
                return Err(
                    Error::invalid("a fused sequencer has one collector and one shard").with_help(
                        "set sequencer.topology=sharded, or leave the counts at \"auto\"",
                    ),
                );
            }
            (Some(shape), _) => shape,
            (None, Some(2..)) => TopologyShape::Sharded,
            (None, None) if spare >= CORES_FOR_SHARDING => TopologyShape::Sharded,
            (None, _) => TopologyShape::Fused,
        };
        let mut topology = Self {
            shape,
            collectors: 1,
            shards: 1,
            threads: Vec::new(),
            is_shared_with_brokers: shape == TopologyShape::Fused
                && settings.cores.is_none()
                && settings.profile != TuningProfile::Dedicated
                && usable <= MAX_CORES_FOR_SHARING,
        };
        if shape == TopologyShape::Sharded {
            topology.collectors = collectors.unwrap_or((spare / 3).clamp(1, MAX_AUTO_COLLECTORS));
            topology.shards = shards.unwrap_or((spare / 2).clamp(2, MAX_AUTO_SHARDS));
        }
        let stages = topology.stages();
        // The lowest cores take most interrupts, so use the highest. With too few cores,
        // neighbouring stages share a thread.
        let cores = &cores[cores.len() - usable.min(stages.len())..];
        let first_stage = |thread: usize| thread * stages.len() / cores.len();
        for (thread, &core) in cores.iter().enumerate() {
            let stages = stages[first_stage(thread)..first_stage(thread + 1)].to_vec();
            topology.threads.push(PinnedThreadPlan { core, stages });
        }
        Ok(topology)
    }

    /// The stages in the order in which a batch passes them.
    fn stages(&self) -> Vec<PipelineStage> {
        match self.shape {
            TopologyShape::Fused => vec![PipelineStage::Fused],
            TopologyShape::Sharded => (0..self.collectors)
                .map(PipelineStage::Collector)
                .chain((0..self.shards).map(PipelineStage::Shard))
                .chain([PipelineStage::Writer])
                .collect(),
        }
    }

    /// True if one of the sequencer's threads is pinned to this core.
    pub fn uses_core(&self, core: usize) -> bool {
        self.threads.iter().any(|thread| thread.core == core)
    }

    /// The index in `threads` of the thread that runs a stage.
    pub fn thread_of(&self, stage: PipelineStage) -> usize {
        let thread = self
            .threads
            .iter()
            .position(|thread| thread.stages.contains(&stage));
        thread.expect("every stage has a thread")
    }
}

impl PinnedThreadPlan {
    /// The thread's name. It has at most 15 bytes, which is all that the kernel keeps.
    pub fn name(&self) -> String {
        match self.stages[..] {
            [PipelineStage::Fused] => "emb-sequencer".into(),
            [PipelineStage::Collector(index)] => format!("emb-collect-{index}"),
            [PipelineStage::Shard(index)] => format!("emb-shard-{index}"),
            [PipelineStage::Writer] => "emb-writer".into(),
            _ => format!("emb-core-{}", self.core),
        }
    }
}

impl fmt::Display for PipelineStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fused => f.write_str("collector, shard and GOI writer fused"),
            Self::Collector(index) => write!(f, "collector {index}"),
            Self::Shard(index) => write!(f, "shard {index}"),
            Self::Writer => f.write_str("GOI writer"),
        }
    }
}

impl fmt::Display for SequencerTopology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, thread) in self.threads.iter().enumerate() {
            if index > 0 {
                f.write_str("; ")?;
            }
            let stages: Vec<_> = thread.stages.iter().map(ToString::to_string).collect();
            write!(f, "{} on core {}", stages.join(", "), thread.core)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    fn plan(cores: std::ops::Range<usize>, changes: &[(&str, &str)]) -> Result<String> {
        plan_with_quota(cores, None, changes)
    }

    fn plan_with_quota(
        cores: std::ops::Range<usize>,
        quota: Option<f64>,
        changes: &[(&str, &str)],
    ) -> Result<String> {
        let settings = changes
            .iter()
            .try_fold(Settings::default(), |settings, (key, value)| {
                settings.with(key, value)
            })?;
        let mut resolved = settings.resolve();
        resolved.process.cpu_quota = quota;
        Ok(SequencerTopology::plan(&resolved, &cores.collect::<Vec<_>>())?.to_string())
    }

    #[test]
    fn cpu_quota_bounds_the_threads_on_a_large_host() {
        assert!(
            plan_with_quota(0..128, Some(4.0), &[])
                .unwrap()
                .contains("fused")
        );
        assert_eq!(
            plan_with_quota(0..128, Some(16.0), &[]).unwrap(),
            plan(0..128, &[]).unwrap()
        );
        let sharded = [("sequencer.topology", "sharded")];
        for (quota, threads) in [(0.5, 1), (2.5, 2)] {
            let plan = plan_with_quota(0..128, Some(quota), &sharded).unwrap();
            assert_eq!(plan.matches("on core").count(), threads, "{plan}");
        }
    }

    #[test]
    fn small_host_is_fused_on_its_highest_core() {
        assert_eq!(
            plan(4..7, &[]).unwrap(),
            "collector, shard and GOI writer fused on core 6"
        );
    }

    #[test]
    fn host_is_sharded_only_with_cores_to_feed_it_and_then_on_six_however_large() {
        let sharded = |first| {
            let stages = [
                "collector 0",
                "collector 1",
                "shard 0",
                "shard 1",
                "shard 2",
                "GOI writer",
            ];
            let threads = stages
                .iter()
                .zip(first..)
                .map(|(stage, core)| format!("{stage} on core {core}"));
            threads.collect::<Vec<_>>().join("; ")
        };
        assert!(plan(0..15, &[]).unwrap().contains("fused"));
        assert_eq!(plan(0..16, &[]).unwrap(), sharded(10));
        assert_eq!(plan(0..128, &[]).unwrap(), sharded(122));
        assert!(
            plan(0..128, &[("sequencer.cores", "1-7")])
                .unwrap()
                .contains("fused")
        );
        assert_eq!(
            plan(0..8, &[("sequencer.cores", "0-7")]).unwrap(),
            sharded(2)
        );
        let asked = plan(0..6, &[("sequencer.topology", "sharded")]).unwrap();
        assert!(
            asked.starts_with("collector 0 on core 2; shard 0"),
            "{asked}"
        );
    }

    #[test]
    fn stages_share_threads_when_cores_are_few() {
        assert_eq!(
            plan(
                0..16,
                &[("sequencer.shards", "3"), ("sequencer.cores", "2-3")]
            )
            .unwrap(),
            "collector 0, shard 0 on core 2; shard 1, shard 2, GOI writer on core 3"
        );
    }

    #[test]
    fn contradictions_and_forbidden_cores_are_refused() {
        assert!(
            plan(
                0..2,
                &[("sequencer.topology", "fused"), ("sequencer.shards", "2")]
            )
            .is_err()
        );
        let error = plan(0..2, &[("sequencer.cores", "[1, 2]")]).unwrap_err();
        assert!(error.to_string().contains("may use [0, 1]"), "{error}");
    }
}
