//! What a set of CPUs shares with another, read from hwloc's XML.

use bytes::Bytes;
use xmlparser::{Token, Tokenizer};

use crate::util::text::ranges;

/// hwloc's object types, with PMIx's abbreviations for them.
const LEVELS: [(&str, &str); 7] = [
    ("Package", "SK"),
    ("L3Cache", "L3"),
    ("L2Cache", "L2"),
    ("L1Cache", "L1"),
    ("Core", "CR"),
    ("PU", "HT"),
    ("NUMANode", "NM"),
];
const MAX_MASK_WORDS: u32 = 1 << 16;

/// A machine's hardware.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    xml: Bytes,
    /// The CPUs of each object, for each of `LEVELS`.
    levels: [Vec<Vec<u32>>; LEVELS.len()],
}

impl Topology {
    /// Reads hwloc 2's XML. `None` if it describes no CPU.
    pub fn parse(xml: String) -> Option<Self> {
        let mut topology = Self::default();
        let mut level = None;
        for token in Tokenizer::from(xml.as_str()) {
            match token.ok()? {
                Token::ElementStart { .. } => level = None,
                Token::Attribute { local, value, .. } => match (local.as_str(), level) {
                    ("type", _) => {
                        level = LEVELS.iter().position(|(name, _)| *name == value.as_str())
                    }
                    ("cpuset", Some(level)) => topology.levels[level].push(cpus_of_mask(&value)),
                    _ => {}
                },
                _ => {}
            }
        }
        topology.xml = xml.into();
        (!topology.objects("PU").is_empty()).then_some(topology)
    }

    /// The XML that it was read from.
    pub fn xml(&self) -> &Bytes {
        &self.xml
    }

    /// The CPUs of each object of an hwloc type, such as `Core`, `Package` or `NUMANode`.
    pub fn objects(&self, kind: &str) -> &[Vec<u32>] {
        LEVELS
            .iter()
            .position(|(name, _)| *name == kind)
            .map_or(&[], |level| &self.levels[level])
    }

    /// PMIx's locality string for a rank that may run on these ascending CPUs.
    pub fn locality(&self, cpus: &[u32]) -> String {
        let mut levels = Vec::new();
        for ((_, abbreviation), objects) in LEVELS.iter().zip(&self.levels) {
            let mut overlapping = Vec::new();
            for (index, object) in (0..).zip(objects) {
                if object.iter().any(|cpu| cpus.binary_search(cpu).is_ok()) {
                    overlapping.push(index);
                }
            }
            if !overlapping.is_empty() {
                levels.push(format!("{abbreviation}{}", ranges(overlapping)));
            }
        }
        levels.join(":")
    }
}

/// hwloc writes masks as 32-bit words, highest first, and leaves zero words empty.
fn cpus_of_mask(mask: &str) -> Vec<u32> {
    let mut cpus = Vec::new();
    for (index, word) in (0..MAX_MASK_WORDS).zip(mask.rsplit(',')) {
        let word = u32::from_str_radix(word.trim_start_matches("0x"), 16).unwrap_or(0);
        for bit in 0..u32::BITS {
            if word & (1 << bit) != 0 {
                cpus.push(index * u32::BITS + bit);
            }
        }
    }
    cpus
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locality_names_the_objects_that_hold_the_cpus() {
        let package = |mask: &str| {
            format!(
                r#"<object type="Package" cpuset="{mask}"><object type="PU" cpuset="{mask}"/></object>"#
            )
        };
        let topology = Topology::parse(format!(
            "<topology>{}{}</topology>",
            package("0x1"),
            package("0x2,,0x0")
        ))
        .unwrap();
        assert_eq!(topology.objects("Package"), [vec![0], vec![65]]);
        assert_eq!(topology.locality(&[65]), "SK1:HT1");
        assert_eq!(topology.locality(&[0, 65]), "SK0-1:HT0-1");
        assert!(Topology::parse("<topology/>".into()).is_none());
    }
}
