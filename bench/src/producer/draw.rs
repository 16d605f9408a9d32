//! Random draws that the load generator and the ideal loop share.

/// How many batches get through before one is dropped.
pub fn until_a_drop(random: &mut fastrand::Rng, probability: f64) -> u64 {
    if probability == 0.0 {
        u64::MAX
    } else {
        ((-random.f64()).ln_1p() / (-probability).ln_1p()) as u64
    }
}

/// For a table of clients that is too large for a core's caches: the same random sequence, advanced
/// far enough to prefetch each client before its use.
pub fn lookahead<T>(table: &[T], random_bits: &fastrand::Rng) -> Option<fastrand::Rng> {
    (size_of_val(table) > 1 << 20).then(|| {
        let mut ahead = random_bits.clone();
        for _ in 0..24 {
            ahead.u64(..);
        }
        ahead
    })
}
