//! What a set of CPUs shares with another, read from hwloc's XML.

use bytes::Bytes;
use xmlparser::{Token, Tokenizer};

use crate::util::text::ranges;

/// hwloc's object types, with PMIx's letters for them.
const LEVELS: [(&str, &str); 7] = [
    ("Package", "SK"),
    ("L3Cache", "L3"),
    ("L2Cache", "L2"),
    ("L1Cache", "L1"),
    ("Core", "CR"),
    ("PU", "HT"),
    ("NUMANode", "NM"),
];

/// A machine's hardware.
#[derive(Clone, Debug, Default)]
pub struct Topology {
    xml: Bytes,
    /// The CPUs of each object, for each of `LEVELS`.
    levels: [Vec<Vec<u32>>; 7],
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
        let touches = |object: &Vec<u32>| object.iter().any(|cpu| cpus.binary_search(cpu).is_ok());
        let parts = LEVELS
            .iter()
            .zip(&self.levels)
            .filter_map(|((_, letters), objects)| {
                let touched = ranges(
                    (0..)
                        .zip(objects)
                        .filter(|(_, object)| touches(object))
                        .map(|(index, _)| index),
                );
                (!touched.is_empty()).then(|| format!("{letters}{touched}"))
            });
        parts.collect::<Vec<_>>().join(":")
    }
}

/// hwloc writes masks as 32-bit words, highest first, and leaves zero words empty.
fn cpus_of_mask(mask: &str) -> Vec<u32> {
    let words = mask
        .rsplit(',')
        .map(|word| u32::from_str_radix(word.trim_start_matches("0x"), 16).unwrap_or(0));
    let bits = |(word, index): (u32, u32)| {
        (0..32)
            .filter(move |bit| word >> bit & 1 == 1)
            .map(move |bit| index * 32 + bit)
    };
    words.zip(0..1 << 16).flat_map(bits).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locality_names_what_the_cpus_touch() {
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
