//! How the demo's ten processes share the memory of one cgroup or host.

use bytesize::ByteSize;
use embarcadero_shm::RegionBackingKind;

use crate::{Error, Result, Settings};

const MIB: u64 = 1 << 20;

/// The memory that the processes use without any input.
const OVERHEAD: u64 = 112 * MIB;
const MIN_REGION: u64 = 16 * MIB;
/// The memory that one byte of input takes. Six processes have it as text and as batches, the
/// publishers' windows may hold all of it, and the directory, which may be on tmpfs, has five
/// copies.
const INPUT_COPIES: u64 = 28;
const MIN_INPUT: u64 = MIB / 2;
/// The demo is to take seconds, so it uses only about this much of a file.
const MAX_INPUT: u64 = 64 * MIB;

/// Returns the settings with a region that fits, and the bytes of input that fit beside the region.
/// An automatically sized region takes at most half of what the overhead leaves.
pub fn fit_to_memory(mut settings: Settings) -> Result<(Settings, usize)> {
    let values = settings.resolve();
    let free = values.free_memory();
    let spare = free.saturating_sub(OVERHEAD);

    // If the region can be placed nowhere, the sequencer reports why. Only a region on tmpfs counts
    // against the memory limit.
    let location = values
        .placement()
        .locations("embarcadero-demo")
        .into_iter()
        .flatten()
        .next();
    let mut region = match location {
        Some(location) if location.backing() == RegionBackingKind::Tmpfs => location.size(),
        _ => 0,
    };
    let share = (spare / 2 / MIB * MIB).max(MIN_REGION);
    if values.region_size.is_none() && region > share {
        region = share;
        settings = settings.with("region.size", &format!("{}MiB", region / MIB))?;
    }

    let input = spare.saturating_sub(region) / INPUT_COPIES;
    if input < MIN_INPUT {
        let mut help = String::from("raise the memory limit of the container or cgroup");
        if values.region_size.is_some() && region > MIN_REGION {
            help += ", or lower region.size";
        } else {
            region = MIN_REGION;
        }
        let needed = ByteSize(OVERHEAD + region + MIN_INPUT * INPUT_COPIES);
        let why = format!(
            "its processes need {needed} of memory, and {} is free",
            ByteSize(free)
        );
        return Err(Error::system("run the demo")(why).with_help(help));
    }
    Ok((settings, input.min(MAX_INPUT) as usize))
}
