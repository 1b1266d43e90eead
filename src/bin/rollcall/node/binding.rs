//! The CPUs that ranks may use.

use anyhow::{Context, Result, ensure};
use nix::sched::CpuSet;
use rollcall::launch::agent::Binding;
use rollcall::process::affinity;

/// The number of CPUs that this process may use.
pub fn cpus() -> usize {
    affinity(0).map_or(1, |allowed| allowed.len())
}

/// The sets that ranks take in turn, within our own CPUs. Empty if ranks are not bound.
pub fn places(binding: Binding) -> Result<Vec<CpuSet>> {
    let kind = match binding {
        Binding::None => return Ok(Vec::new()),
        Binding::Hwthread => "PU",
        Binding::Core => "Core",
        Binding::Socket => "Package",
        Binding::Numa => "NUMANode",
    };
    let topology =
        rollcall::machine::topology().context("--bind-to needs hwloc 2 (libhwloc.so.15)")?;
    let places = within(topology.objects(kind), &affinity(0).unwrap_or_default())?;
    ensure!(
        !places.is_empty(),
        "--bind-to: hwloc finds no {kind} among the CPUs that we may use"
    );
    Ok(places)
}

fn within(objects: &[Vec<u32>], allowed: &[u32]) -> Result<Vec<CpuSet>> {
    let mut places = Vec::new();
    for object in objects {
        let mut place = CpuSet::new();
        for cpu in object {
            if allowed.binary_search(cpu).is_ok() {
                place.set(*cpu as usize)?;
            }
        }
        if place != CpuSet::new() {
            places.push(place);
        }
    }
    Ok(places)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_stay_inside_the_cpuset() {
        let places = within(&[vec![0, 1], vec![2, 3], vec![4, 5]], &[1, 4, 5]).unwrap();
        let members = |place: &CpuSet| (0..8).filter(|cpu| place.is_set(*cpu).unwrap()).collect();
        assert_eq!(
            places.iter().map(members).collect::<Vec<Vec<_>>>(),
            [vec![1], vec![4, 5]]
        );
    }
}
