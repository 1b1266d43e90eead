//! What a Slurm site has configured in `mpi.conf`, and what the stock plugin's variables ask for.
//!
//! The plugin and `rollcall doctor` share this, so that both see the same settings. Later sources win:
//! the stock keys, the `Rollcall*` keys, the stock variables, then the `ROLLCALL_*` variables.

use std::path::{Path, PathBuf};

use crate::Config;
use crate::error::{ErrorKind, Result, invalid};
use crate::settings::{Path as Transport, SETTINGS, Setting, switch};
use crate::util::text::{meaningful_lines, one_line};

/// Stock keys and variables that mean the same as one of our settings.
const SYNONYMS: [(&str, Option<&str>, &str); 4] = [
    ("PMIxTimeout", Some("SLURM_PMIX_TIMEOUT"), "timeout"),
    ("PMIxCliTmpDirBase", Some("SLURM_PMIX_TMPDIR"), "tmpdir"),
    ("PMIxTlsUCX", None, "ucx_tls"),
    ("PMIxNetDevicesUCX", None, "ucx_net_devices"),
];
const DIRECT: (&str, &str) = ("PMIxDirectConn", "SLURM_PMIX_DIRECT_CONN");
const DIRECT_UCX: (&str, &str) = ("PMIxDirectConnUCX", "SLURM_PMIX_DIRECT_CONN_UCX");
/// Variables of other programs that settings default to.
const FALLBACKS: [&str; 3] = ["UCX_TLS", "UCX_NET_DEVICES", "OMPI_MCA_mpi_ft_enable"];
const DEEPEST_INCLUDE: usize = 8;

/// The contents of `mpi.conf`.
#[derive(Clone, Debug, Default)]
pub struct Site {
    entries: Vec<Entry>,
}

#[derive(Clone, Debug)]
struct Entry {
    /// The file and line, or the variable.
    origin: String,
    key: String,
    value: String,
}

impl Site {
    /// Where Slurm keeps the file: beside `slurm.conf`.
    pub fn default_path() -> PathBuf {
        let places = [
            "/etc/slurm/slurm.conf",
            "/run/slurm/conf/slurm.conf",
            "/usr/local/etc/slurm.conf",
        ];
        let found = || {
            places
                .into_iter()
                .find(|place| Path::new(place).exists())
                .unwrap_or(places[0])
                .into()
        };
        std::env::var_os("SLURM_CONF")
            .map_or_else(found, PathBuf::from)
            .with_file_name("mpi.conf")
    }

    /// Reads the file. One that does not exist is empty.
    pub fn read(path: &Path) -> Result<Self> {
        let mut site = Self::default();
        if path.exists() {
            site.include(path, 0)?;
        }
        Ok(site)
    }

    fn include(&mut self, path: &Path, depth: usize) -> Result<()> {
        let bytes = std::fs::read(path).map_err(|error| {
            ErrorKind::System.because(format!("cannot read {}: {error}", path.display()))
        })?;
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = meaningful_lines(&text);
        while let Some((number, first)) = lines.next() {
            let origin = format!("{} line {number}", path.display());
            let mut line = first.to_owned();
            while line.ends_with('\\') {
                line.pop();
                line += lines.next().map_or("", |(_, next)| next);
            }
            let located = |problem: &str| invalid(format!("{origin}: {problem}"));
            match line
                .split_once(char::is_whitespace)
                .filter(|(word, _)| word.eq_ignore_ascii_case("include"))
            {
                Some(_) if depth == DEEPEST_INCLUDE => {
                    return Err(located("Include is nested too deeply"));
                }
                Some((_, name)) => {
                    self.include(&path.with_file_name("").join(name.trim()), depth + 1)?
                }
                None => {
                    let pairs = pairs(&line).ok_or_else(|| located("expected Key=Value"))?;
                    let entry = |(key, value): (&str, &str)| Entry {
                        origin: origin.clone(),
                        key: key.into(),
                        value: value.into(),
                    };
                    self.entries.extend(pairs.into_iter().map(entry));
                }
            }
        }
        Ok(())
    }

    fn entry(&self, key: &str) -> Option<&Entry> {
        self.entries
            .iter()
            .rfind(|entry| entry.key.eq_ignore_ascii_case(key))
    }

    /// The variables that `PMIxEnv` sets for slurmstepd and the ranks.
    pub fn environment(&self) -> impl Iterator<Item = (&str, &str)> {
        let items = self
            .entry("PMIxEnv")
            .into_iter()
            .flat_map(|entry| entry.value.split(';'));
        let pairs = items
            .filter_map(|item| item.split_once('='))
            .map(|(name, value)| (name.trim(), value.trim()));
        pairs.filter(|(name, value)| {
            !name.is_empty() && !name.contains('\0') && !value.contains('\0')
        })
    }

    /// The names of all variables that [`Self::configure`] reads.
    pub fn variables() -> impl Iterator<Item = String> {
        let stock = SYNONYMS
            .iter()
            .filter_map(|(_, variable, _)| *variable)
            .chain([DIRECT.1, DIRECT_UCX.1]);
        SETTINGS
            .iter()
            .map(Setting::variable)
            .chain(stock.chain(FALLBACKS).map(String::from))
    }

    /// Applies the file, then the job's variables, which cannot change what only a site may.
    pub fn configure(
        &self,
        config: &mut Config,
        job: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        // Slurm makes a job's TMPDIR only after our part is done, so it cannot be a default here.
        let lookup = |name: &str| match self.environment().filter(|(key, _)| *key == name).last() {
            Some((_, value)) => Some(value.to_owned()),
            None => job(name).filter(|value| name != "TMPDIR" && !value.trim().is_empty()),
        };
        let variable = |name: &str| {
            lookup(name).map(|value| Entry {
                origin: name.into(),
                key: name.into(),
                value,
            })
        };

        config.set_from("the default under Slurm", "allow_ucx", "no")?;
        let (direct, ucx) = (self.entry(DIRECT.0), self.entry(DIRECT_UCX.0));
        choose_transport(config, direct, ucx)?;
        for (key, setting) in SYNONYMS
            .iter()
            .map(|(key, _, setting)| (*key, *setting))
            .chain([(DIRECT_UCX.0, "allow_ucx")])
        {
            self.entry(key)
                .map(|entry| entry.set(config, setting))
                .transpose()?;
        }
        if let Some(debug) = self
            .entry("PMIxDebug")
            .filter(|entry| entry.value.parse().is_ok_and(|level: u32| level > 0))
        {
            config.set_from(&debug.origin, "log", "debug")?;
        }
        // Other keys belong to other plugins, or have no meaning for us.
        for entry in self
            .entries
            .iter()
            .filter(|entry| entry.key.to_ascii_lowercase().starts_with("rollcall"))
        {
            entry.set(config, &entry.key)?;
        }

        let (asks_direct, asks_ucx) = (variable(DIRECT.1), variable(DIRECT_UCX.1));
        if asks_direct.is_some() || asks_ucx.is_some() {
            choose_transport(
                config,
                asks_direct.as_ref().or(direct),
                asks_ucx.as_ref().or(ucx),
            )?;
        }
        for (_, name, setting) in SYNONYMS {
            name.and_then(variable)
                .map(|entry| entry.set(config, setting))
                .transpose()?;
        }
        config.read_variables(lookup, false)
    }
}

impl Entry {
    fn set(&self, config: &mut Config, setting: &str) -> Result<()> {
        config.set_from(&self.origin, setting, &self.value)
    }

    fn switch(&self) -> Result<(bool, &str)> {
        let refusal = |error| {
            invalid(format!(
                "{}: {:?}: {error}",
                self.origin,
                one_line(&self.value)
            ))
        };
        switch(&self.value)
            .map(|on| (on, self.origin.as_str()))
            .map_err(refusal)
    }
}

/// The stock plugin has two switches where we have one choice.
fn choose_transport(
    config: &mut Config,
    direct: Option<&Entry>,
    ucx: Option<&Entry>,
) -> Result<()> {
    let (origin, transport) = match (
        direct.map(Entry::switch).transpose()?,
        ucx.map(Entry::switch).transpose()?,
    ) {
        (Some((false, origin)), _) => (origin, "relay"),
        (_, Some((true, origin))) => (origin, "ucx"),
        (_, Some((false, origin))) => (origin, "tcp"),
        (Some((true, origin)), None) if config.settings().transport == Transport::Relay => {
            (origin, "tcp")
        }
        _ => return Ok(()),
    };
    config.set_from(origin, "transport", transport)
}

/// Splits a line into its `Key=Value` pairs. A value is quoted, or runs up to the next key.
fn pairs(mut line: &str) -> Option<Vec<(&str, &str)>> {
    fn key_and_rest(text: &str) -> Option<(&str, &str)> {
        let (key, rest) = text
            .split_once('=')
            .map(|(key, rest)| (key.trim(), rest.trim_start()))?;
        (!key.is_empty()
            && key
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)))
        .then_some((key, rest))
    }
    let mut pairs = Vec::new();
    while !line.trim().is_empty() {
        let (key, rest) = key_and_rest(line)?;
        let value;
        (value, line) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => {
                let gaps = rest.match_indices(char::is_whitespace).map(|(at, _)| at);
                let mut ends = gaps.filter(|at| !rest[..*at].trim_end().ends_with(';'));
                rest.split_at(
                    ends.find(|at| key_and_rest(&rest[*at..]).is_some())
                        .unwrap_or(rest.len()),
                )
            }
        };
        pairs.push((key, value.trim()));
    }
    Some(pairs)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn site(text: &str) -> Result<Site> {
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join("mpi.conf"), text).unwrap();
        std::fs::write(directory.path().join("more.conf"), "RollcallTimeout=9").unwrap();
        Site::read(&directory.path().join("mpi.conf"))
    }

    fn configured(text: &str, variables: &[(&str, &str)]) -> Result<Config> {
        let lookup = |name: &str| {
            variables
                .iter()
                .find(|(key, _)| *key == name)
                .map(|(_, value)| value.to_string())
        };
        let mut config = Config::new();
        site(text)?.configure(&mut config, lookup).map(|()| config)
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let text = "\u{feff}rollcallTRANSPORT\t= Relay # why\r\n\r\nRollcallPorts = 5000 - 5009 PMIxTlsUCX=\"tcp\"\r\n\
                    RollcallUcxNetDevices=eth0,\\\r\n  eth1\r\nINCLUDE more.conf\r\nPMIxCollFence=ring\r\n";
        let config = configured(text, &[]).unwrap();
        let settings = config.settings();
        assert_eq!(
            (settings.transport, &settings.ports),
            (Transport::Relay, &Some(5000..=5009))
        );
        assert_eq!(
            (settings.ucx_tls.as_str(), settings.ucx_net_devices.as_str()),
            ("tcp", "eth0,eth1")
        );
        assert_eq!(settings.timeout, Duration::from_secs(9));
    }

    #[test]
    fn a_bad_line_is_named() {
        for line in [
            "RollcallTimeout=soon",
            "RollcallTimeot=1",
            "PMIxDirectConn=maybe",
            "nonsense",
            "Include mpi.conf",
        ] {
            let message = configured(&format!("# first\n{line}\n"), &[])
                .err()
                .unwrap()
                .message;
            assert!(message.contains("mpi.conf line 2"), "{message}");
        }
    }

    #[test]
    fn only_the_site_allows_ucx() {
        let asks = [
            ("ROLLCALL_ALLOW_UCX", "yes"),
            ("SLURM_PMIX_DIRECT_CONN_UCX", "true"),
        ];
        let allows = |text| configured(text, &asks).unwrap().settings().allow_ucx;
        assert!(!allows(""));
        assert!(allows("PMIxDirectConnUCX=true") && allows("RollcallAllowUCX=yes"));
        assert!(!allows("RollcallAllowUCX=no\nPMIxDirectConnUCX=true"));
    }

    #[test]
    fn variables_win_over_the_file_and_ours_over_the_stock_ones() {
        let transport = |text, variables| configured(text, variables).unwrap().settings().transport;
        assert_eq!(transport("PMIxDirectConnUCX=yes", &[]), Transport::Ucx);
        assert_eq!(
            transport(
                "PMIxDirectConnUCX=yes",
                &[("SLURM_PMIX_DIRECT_CONN_UCX", "0")]
            ),
            Transport::Tcp
        );
        assert_eq!(
            transport("PMIxDirectConn=no", &[("SLURM_PMIX_DIRECT_CONN_UCX", "1")]),
            Transport::Relay
        );
        assert_eq!(
            transport("PMIxDirectConn=no", &[("SLURM_PMIX_DIRECT_CONN", "1")]),
            Transport::Tcp
        );
        assert_eq!(
            transport(
                "",
                &[
                    ("SLURM_PMIX_DIRECT_CONN", "0"),
                    ("ROLLCALL_TRANSPORT", "tcp")
                ]
            ),
            Transport::Tcp
        );
        let config = configured("RollcallTimeout=5", &[("SLURM_PMIX_TIMEOUT", "7")]).unwrap();
        assert_eq!(config.settings().timeout, Duration::from_secs(7));
    }

    #[test]
    fn the_site_can_set_variables() {
        let text = "PMIxEnv=A=b=c; UCX_TLS=rc,ud;";
        assert_eq!(
            site(text).unwrap().environment().collect::<Vec<_>>(),
            [("A", "b=c"), ("UCX_TLS", "rc,ud")]
        );
        assert_eq!(
            configured(text, &[("UCX_TLS", "tcp")])
                .unwrap()
                .settings()
                .ucx_tls,
            "rc,ud"
        );
    }
}
