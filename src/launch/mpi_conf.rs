//! The settings of a step under Slurm, from `slurm.conf`, `mpi.conf` and the job's variables.
//!
//! The plugin and `rollcall doctor` both call [`configure_step`]. Later sources win: `slurm.conf`, the
//! keys of Slurm's own pmix plugin, the `Rollcall*` keys, that plugin's variables, then `ROLLCALL_*`.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use crate::Config;
use crate::error::{ErrorKind, Result, invalid};
use crate::settings::{Path as Transport, SETTINGS, Setting, switch};
use crate::util::text::{meaningful_lines, one_line};

/// The stock plugin's keys that mean the same as one of our settings.
const STOCK_KEYS: [(&str, &str); 5] = [
    ("PMIxTimeout", "timeout"),
    ("PMIxCliTmpDirBase", "tmpdir"),
    ("PMIxTlsUCX", "ucx_tls"),
    ("PMIxNetDevicesUCX", "ucx_net_devices"),
    (DIRECT_UCX_KEY, "allow_ucx"),
];
/// The stock plugin's variables that mean the same as one of our settings.
const STOCK_VARIABLES: [(&str, &str); 2] = [
    ("SLURM_PMIX_TIMEOUT", "timeout"),
    ("SLURM_PMIX_TMPDIR", "tmpdir"),
];
const DIRECT_KEY: &str = "PMIxDirectConn";
const DIRECT_VARIABLE: &str = "SLURM_PMIX_DIRECT_CONN";
const DIRECT_UCX_KEY: &str = "PMIxDirectConnUCX";
const DIRECT_UCX_VARIABLE: &str = "SLURM_PMIX_DIRECT_CONN_UCX";
/// Variables of other programs that settings default to.
const FALLBACKS: [&str; 3] = ["UCX_TLS", "UCX_NET_DEVICES", "OMPI_MCA_mpi_ft_enable"];
const DEFAULT_ORIGIN: &str = "the default under Slurm";
const MAX_INCLUDE_DEPTH: usize = 8;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// The keys of `slurm.conf` that settings default to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SlurmConf {
    /// `SrunPortRange`.
    pub srun_ports: Option<RangeInclusive<u16>>,
    /// `TmpFS` on this node.
    pub tmp_fs: Option<String>,
}

impl SlurmConf {
    /// Where Slurm's commands look for the file. It need not exist.
    pub fn default_path() -> PathBuf {
        const PLACES: [&str; 3] = [
            "/etc/slurm/slurm.conf",
            "/run/slurm/conf/slurm.conf",
            "/usr/local/etc/slurm.conf",
        ];
        if let Some(path) = std::env::var_os("SLURM_CONF") {
            return path.into();
        }
        let found = PLACES.into_iter().find(|place| Path::new(place).exists());
        found.unwrap_or(PLACES[0]).into()
    }

    /// Reads the file, for a program that cannot ask Slurm. `node` and `host` stand for `%n` and `%h`.
    pub fn read(path: &Path, node: &str, host: &str) -> Self {
        let mut file = Site::default();
        // Slurm's own commands report a bad file. The other lines still count.
        let _ = file.read_file(path, 0);
        let value = |key| file.find(key).map(|found| found.value.as_str());
        let parse_range = |text: &str| {
            let (first, last) = text.split_once('-')?;
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
        };
        let tmp_fs = value("TmpFS").unwrap_or("/tmp");
        Self {
            srun_ports: value("SrunPortRange").and_then(parse_range),
            tmp_fs: Some(tmp_fs.replace("%n", node).replace("%h", host)),
        }
    }
}

/// Applies every source of a step's settings. `job` looks up the user's variables.
pub fn configure_step(
    config: &mut Config,
    slurm: &SlurmConf,
    site: &Site,
    job: impl Fn(&str) -> Option<String>,
) -> Result<()> {
    if let Some(ports) = &slurm.srun_ports {
        let first = (*ports.start()).max(FIRST_UNPRIVILEGED_PORT);
        let range = format!("{first}-{}", ports.end());
        config.set_from("SrunPortRange", "ports", &range)?;
    }
    if let Some(directory) = &slurm.tmp_fs {
        config.set_from("TmpFS", "tmpdir", directory)?;
    }
    site.configure(config, job)
}

/// What the site has written in `mpi.conf`.
#[derive(Clone, Debug, Default)]
pub struct Site {
    assignments: Vec<Assignment>,
}

/// A `Key=Value` of a file, or a variable.
#[derive(Clone, Debug)]
struct Assignment {
    /// The file and line, or the variable's name.
    origin: String,
    key: String,
    value: String,
}

impl Site {
    /// Reads the file. One that does not exist is empty.
    pub fn read(path: &Path) -> Result<Self> {
        let mut site = Self::default();
        if path.exists() {
            site.read_file(path, 0)?;
        }
        Ok(site)
    }

    /// Takes every line that can be understood, and returns the error of the first that cannot.
    fn read_file(&mut self, path: &Path, depth: usize) -> Result<()> {
        let bytes = std::fs::read(path).map_err(|error| {
            ErrorKind::System.because(format!("cannot read {}: {error}", path.display()))
        })?;
        let text = String::from_utf8_lossy(&bytes);
        let mut lines = meaningful_lines(&text);
        let mut first_error = None;
        while let Some((number, first)) = lines.next() {
            let origin = format!("{} line {number}", path.display());
            let mut line = first.to_owned();
            while line.ends_with('\\') {
                line.pop();
                line += lines.next().map_or("", |(_, next)| next);
            }
            if let Err(error) = self.read_line(&line, &origin, path, depth) {
                // A file that includes itself would otherwise be read once for each path through it.
                if depth > 0 {
                    return Err(error);
                }
                first_error.get_or_insert(error);
            }
        }
        first_error.map_or(Ok(()), Err)
    }

    fn read_line(&mut self, line: &str, origin: &str, path: &Path, depth: usize) -> Result<()> {
        if let Some((word, name)) = line.split_once(char::is_whitespace)
            && word.eq_ignore_ascii_case("include")
        {
            if depth == MAX_INCLUDE_DEPTH {
                return Err(invalid(format!("{origin}: Include is nested too deeply")));
            }
            return self.read_file(&path.with_file_name("").join(name.trim()), depth + 1);
        }
        let Some(pairs) = split_pairs(line) else {
            return Err(invalid(format!("{origin}: expected Key=Value")));
        };
        for (key, value) in pairs {
            self.assignments.push(Assignment {
                origin: origin.into(),
                key: key.into(),
                value: value.into(),
            });
        }
        Ok(())
    }

    fn find(&self, key: &str) -> Option<&Assignment> {
        self.assignments
            .iter()
            .rfind(|assignment| assignment.key.eq_ignore_ascii_case(key))
    }

    /// The variables that `PMIxEnv` sets for slurmstepd and the ranks.
    pub fn environment(&self) -> impl Iterator<Item = (&str, &str)> {
        let list = self.find("PMIxEnv").map_or("", |found| &found.value);
        list.split(';')
            .filter_map(|item| item.split_once('='))
            .map(|(name, value)| (name.trim(), value.trim()))
            .filter(|(name, value)| {
                !name.is_empty() && !name.contains('\0') && !value.contains('\0')
            })
    }

    /// The names of all variables that [`Self::configure`] reads.
    pub fn variables() -> impl Iterator<Item = String> {
        let stock = STOCK_VARIABLES.map(|(variable, _)| variable);
        let others = stock
            .into_iter()
            .chain([DIRECT_VARIABLE, DIRECT_UCX_VARIABLE])
            .chain(FALLBACKS);
        let ours = SETTINGS.iter().map(Setting::variable);
        ours.chain(others.map(String::from))
    }

    /// Applies the file, then the job's variables, which cannot change what only a site may.
    pub fn configure(
        &self,
        config: &mut Config,
        job: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        config.set_from(DEFAULT_ORIGIN, "allow_ucx", "no")?;
        // With a port, tasks get no PMI_SIZE, which programs without MPI take as a sign of one job.
        config.set_from(DEFAULT_ORIGIN, "pmi", "port")?;
        self.apply_keys(config)?;
        self.apply_variables(config, |name| {
            if let Some((_, value)) = self.environment().filter(|(key, _)| *key == name).last() {
                return Some(value.to_owned());
            }
            // Slurm makes a job's TMPDIR only after the plugin's hooks, so it cannot be a default.
            job(name).filter(|value| name != "TMPDIR" && !value.trim().is_empty())
        })
    }

    fn apply_keys(&self, config: &mut Config) -> Result<()> {
        choose_transport(config, self.find(DIRECT_KEY), self.find(DIRECT_UCX_KEY))?;
        for (key, setting) in STOCK_KEYS {
            if let Some(assignment) = self.find(key) {
                assignment.apply(config, setting)?;
            }
        }
        if let Some(debug) = self.find("PMIxDebug")
            && debug.value.parse().is_ok_and(|level: u32| level > 0)
        {
            config.set_from(&debug.origin, "log", "debug")?;
        }
        // Other keys belong to other plugins, or have no meaning for us.
        for assignment in &self.assignments {
            if assignment.key.to_ascii_lowercase().starts_with("rollcall") {
                assignment.apply(config, &assignment.key)?;
            }
        }
        Ok(())
    }

    fn apply_variables(
        &self,
        config: &mut Config,
        lookup: impl Fn(&str) -> Option<String>,
    ) -> Result<()> {
        let variable = |name: &str| {
            lookup(name).map(|value| Assignment {
                origin: name.into(),
                key: name.into(),
                value,
            })
        };
        let direct = variable(DIRECT_VARIABLE);
        let ucx = variable(DIRECT_UCX_VARIABLE);
        if direct.is_some() || ucx.is_some() {
            let direct = direct.as_ref().or(self.find(DIRECT_KEY));
            let ucx = ucx.as_ref().or(self.find(DIRECT_UCX_KEY));
            choose_transport(config, direct, ucx)?;
        }
        for (name, setting) in STOCK_VARIABLES {
            if let Some(assignment) = variable(name) {
                assignment.apply(config, setting)?;
            }
        }
        config.read_variables(lookup, false)
    }
}

impl Assignment {
    fn apply(&self, config: &mut Config, setting: &str) -> Result<()> {
        config.set_from(&self.origin, setting, &self.value)
    }

    fn is_on(&self) -> Result<bool> {
        switch(&self.value).map_err(|error| {
            let value = one_line(&self.value);
            invalid(format!("{}: {value:?}: {error}", self.origin))
        })
    }
}

/// The stock plugin has two switches where we have one choice.
fn choose_transport(
    config: &mut Config,
    direct: Option<&Assignment>,
    ucx: Option<&Assignment>,
) -> Result<()> {
    let wants_ucx = ucx.map(Assignment::is_on).transpose()?;
    if let Some(direct) = direct {
        if !direct.is_on()? {
            return config.set_from(&direct.origin, "transport", "relay");
        }
        if config.settings().transport == Transport::Relay {
            config.set_from(&direct.origin, "transport", "tcp")?;
        }
    }
    if let Some(ucx) = ucx {
        let transport = if wants_ucx == Some(true) {
            "ucx"
        } else {
            "tcp"
        };
        config.set_from(&ucx.origin, "transport", transport)?;
    }
    Ok(())
}

/// Splits a line into its `Key=Value` pairs. A value is quoted, or runs up to the next key.
fn split_pairs(mut line: &str) -> Option<Vec<(&str, &str)>> {
    let mut pairs = Vec::new();
    while !line.trim().is_empty() {
        let (key, rest) = split_key(line)?;
        let (value, remainder) = match rest.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => rest.split_at(end_of_value(rest)),
        };
        pairs.push((key, value.trim()));
        line = remainder;
    }
    Some(pairs)
}

/// The key that a text starts with, and what follows its `=`.
fn split_key(text: &str) -> Option<(&str, &str)> {
    let (key, rest) = text.split_once('=')?;
    let key = key.trim();
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    (!key.is_empty() && key.chars().all(allowed)).then_some((key, rest.trim_start()))
}

/// Where an unquoted value ends. After a `;` comes another variable of `PMIxEnv`, and not a key.
fn end_of_value(text: &str) -> usize {
    for (at, _) in text.match_indices(char::is_whitespace) {
        if !text[..at].trim_end().ends_with(';') && split_key(&text[at..]).is_some() {
            return at;
        }
    }
    text.len()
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
    fn slurm_conf_gives_the_defaults() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("slurm.conf");
        let text = "Include %c.conf\nInclude ports.conf\ntmpfs=/scratch/%n/%h\n";
        std::fs::write(&path, text).unwrap();
        std::fs::write(path.with_file_name("ports.conf"), "SrunPortRange=1000-2000").unwrap();
        let slurm = SlurmConf::read(&path, "n1", "host1");
        let mut config = Config::new();
        configure_step(&mut config, &slurm, &Site::default(), |_| None).unwrap();
        assert_eq!(config.settings().ports, Some(1024..=2000));
        assert_eq!(config.settings().tmpdir, Some("/scratch/n1/host1".into()));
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
