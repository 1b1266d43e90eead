//! The keys that libraries are known to write once between `PMIx_Init` and `PMIx_Finalize`. Only these
//! are safe to send to a client that has not asked, because libpmix never drops a value.
//!
//! A program's own key may look like any of them, so a row spells its keys out, and they must hold bytes.

use super::value::Value;
use crate::client::call::KeyValue;

/// In a pattern, one or more decimal digits.
const DECIMAL: u8 = b'#';
/// In a pattern, four or more hexadecimal digits.
const HEXADECIMAL: u8 = b'%';

struct Library {
    /// Patterns of keys that only this library is likely to use.
    keys: &'static [&'static str],
    /// Keys with common names or other types, which count only beside one of `keys`.
    companions: &'static [&'static str],
}

const LIBRARIES: [Library; 5] = [
    // Open MPI 4.1 and 5.0, and their OpenSHMEM: every `OPAL_MODEX_SEND` is in the initialization of
    // a component, and is named after it and its version by `mca_base_component_to_string`.
    Library {
        keys: &[
            "btl.ofi.#.#",
            "btl.openib.#.#",
            "btl.portals4.#.#",
            "btl.sm.#.#",
            "btl.tcp.#.#",
            "btl.uct.#.#",
            "btl.ugni.#.#",
            "btl.usnic.#.#",
            "btl.vader.#.#",
            "mtl.ofi.#.#",
            "mtl.portals4.#.#",
            "mtl.psm.#.#",
            "mtl.psm2.#.#",
            "pml.base.#.#",
            "pml.ucx.#.#",
            "pml.yalla.#.#",
            "smsc.cma.#.#",
            "smsc.xpmem.#.#",
        ],
        // `ompi_proc_init` and `orte/mca/ess`.
        companions: &[
            "OMPI_ARCH",
            "opal.pmix.arch",
            "opal.puri",
            "pmix.cpuset",
            "pmix.hname",
        ],
    },
    // MPICH: the first number counts up with each exchange in `src/util/mpir_pmi.c`. Its keys for a
    // group are left out, since they have no such number.
    Library {
        keys: &["-allgather-#-#", "-allgather-shm-#-#", "-bcast-#-#"],
        companions: &[],
    },
    // Sandia OpenSHMEM: each `shmem_runtime_put` is in the start-up of a transport, in
    // `src/transport_*.c`, or in `src/runtime_util.c`.
    Library {
        keys: &[
            "cma-procid",
            "fi_epname",
            "heap_rkey_len",
            "portals4-procid",
            "xpmem-segids",
        ],
        companions: &[
            "addr#",
            "addr_len",
            "data_base",
            "data_rkey",
            "data_rkey_len",
            "fi_data_addr",
            "fi_data_key",
            "fi_ext_heap_addr",
            "fi_ext_heap_key",
            "fi_heap_addr",
            "fi_heap_key",
            "heap_base",
            "heap_rkey",
            "hostname",
            "hostname_len",
            "portals4-bases",
        ],
    },
    // NVSHMEM: `key_index` counts up with each exchange in `bootstrap_pmix.c`.
    Library {
        keys: &["BOOTSTRAP-%", "BOOTSTRAP-%-%", "BOOTSTRAP-ALLGATHER-%"],
        companions: &[],
    },
    // Charm++ on UCX: `UcxInitEps` runs once, and puts a rank's address in numbered parts.
    Library {
        keys: &["UCX-size-#"],
        companions: &["UCX-#-#"],
    },
];

/// Whether none of these keys of one rank will get another value.
pub fn is_written_once(entries: &[KeyValue]) -> bool {
    let mut companions = Vec::new();
    let mut others = Vec::new();
    for entry in entries {
        let is_own = |library: &&Library| matches_any(library.keys, &entry.key);
        match LIBRARIES.iter().find(is_own) {
            Some(library) if Value(entry.value.clone()).is_byte_object() => {
                companions.push(library.companions);
            }
            _ => others.push(&entry.key),
        }
    }
    let is_companion = |key: &[u8]| companions.iter().any(|names| matches_any(names, key));
    others.iter().all(|key| is_companion(key))
}

fn matches_any(patterns: &[&str], key: &[u8]) -> bool {
    patterns.iter().any(|pattern| matches(pattern, key))
}

fn matches(pattern: &str, mut key: &[u8]) -> bool {
    for expected in pattern.bytes() {
        let (length, least) = match expected {
            DECIMAL => (key.iter().take_while(|c| c.is_ascii_digit()).count(), 1),
            HEXADECIMAL => (key.iter().take_while(|c| c.is_ascii_hexdigit()).count(), 4),
            _ => (usize::from(key.first() == Some(&expected)), 1),
        };
        if length < least {
            return false;
        }
        key = &key[length..];
    }
    key.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn are_known(keys: &[&'static str]) -> bool {
        let entry = |key: &&'static str| KeyValue {
            key: (*key).into(),
            value: Value::bytes(b"address").0,
        };
        is_written_once(&keys.iter().map(entry).collect::<Vec<_>>())
    }

    #[test]
    fn the_keys_of_each_library_are_known() {
        assert!(are_known(&["btl.vader.4.1", "pml.base.2.0", "pmix.hname"]));
        assert!(are_known(&["-allgather-shm-1-127", "-bcast-2-0"]));
        assert!(are_known(&["hostname", "fi_epname"]));
        assert!(are_known(&["BOOTSTRAP-000a", "BOOTSTRAP-0001-0000007f"]));
        assert!(are_known(&["UCX-size-3", "UCX-3-0"]));
    }

    #[test]
    fn a_programs_own_keys_are_not_however_alike() {
        let alike = [
            "btl.mine.4.1",
            "btl.tcp.4.1.x",
            "btl.tcp",
            "hostname",
            "-allgather-group-0",
            "BOOTSTRAP-1",
            "UCX-3-0",
        ];
        for key in alike {
            assert!(!are_known(&[key]), "{key}");
        }
        assert!(!are_known(&["btl.tcp.4.1", "hostname"]));
        let text = KeyValue {
            key: "btl.tcp.4.1".into(),
            value: Value::string("not bytes").0,
        };
        assert!(!is_written_once(&[text]));
    }
}
