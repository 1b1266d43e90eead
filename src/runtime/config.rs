//! Settings with their origins, and what else a host may choose.

use std::collections::BTreeMap;
use std::io::Write;
use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use tracing::{Dispatch, Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::layer::SubscriberExt;

use crate::client::environment::FAULT_TOLERANCE_VARIABLE;
use crate::error::{Result, invalid};
use crate::job::CommandLine;
use crate::settings::{JOB_WIDE, SETTINGS, Setting, Settings, switch};
use crate::util::text::one_line;

type Sink = Arc<dyn Fn(Level, &str) + Send + Sync>;

/// Other programs' variables, and the settings that they are the defaults of.
const FOREIGN_VARIABLES: [(&str, &str); 3] = [
    ("UCX_TLS", "ucx_tls"),
    ("UCX_NET_DEVICES", "ucx_net_devices"),
    ("TMPDIR", "tmpdir"),
];

/// A setting that was set.
#[derive(Clone)]
struct Given {
    text: String,
    origin: String,
    /// Whether it comes from [`Config::set`], and so is the host's own choice.
    is_fixed: bool,
}

/// What a hub, node or peer is made with.
#[derive(Clone, Default)]
pub struct Config {
    settings: Settings,
    given: BTreeMap<&'static str, Given>,
    sink: Option<Sink>,
    pub(super) user: Option<u32>,
    pub(super) hub_address: Option<IpAddr>,
    pub(super) awaits_starts: bool,
    pub(super) relies_on_scheduler: bool,
    pub(super) directory_name: Option<String>,
    pub(super) command_lines: BTreeMap<u32, CommandLine>,
}

impl Config {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The defaults, and what this process's environment sets.
    pub fn from_environment() -> Result<Self> {
        let mut config = Self::new();
        config.read_variables(
            |name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()),
            true,
        )?;
        Ok(config)
    }

    /// Takes what an environment sets. Unless `site_too`, settings that are the site's are skipped.
    pub fn read_variables(
        &mut self,
        lookup: impl Fn(&str) -> Option<String>,
        site_too: bool,
    ) -> Result<()> {
        let lookup = |name: &str| lookup(name).filter(|value| !value.trim().is_empty());
        for setting in SETTINGS {
            let variable = setting.variable();
            if (site_too || !setting.site_only)
                && let Some(value) = lookup(&variable)
            {
                self.set_from(&variable, setting.name, &value)?;
            }
        }
        for (variable, name) in FOREIGN_VARIABLES {
            if let Some(value) = lookup(variable).filter(|_| !self.given.contains_key(name)) {
                // These are not ours, so a value that we cannot read must not stop a job.
                let _ = self.set_from(variable, name, &value);
            }
        }
        if lookup("ROLLCALL_ON_FAILURE").is_none()
            && lookup(FAULT_TOLERANCE_VARIABLE).is_some_and(|value| switch(&value) == Ok(true))
        {
            self.set_from(FAULT_TOLERANCE_VARIABLE, "on_failure", "continue")?;
        }
        Ok(())
    }

    /// Sets a setting, by any spelling of its name.
    pub fn set(&mut self, name: &str, value: &str) -> Result<()> {
        let given = Given {
            text: value.trim().into(),
            origin: name.into(),
            is_fixed: true,
        };
        self.apply(name, given)
    }

    /// Sets a value that a user or a site wrote, and notes where. Under a scheduler, a hub gives
    /// such a value up for that of its nodes.
    pub fn set_from(&mut self, origin: &str, name: &str, value: &str) -> Result<()> {
        let given = Given {
            text: value.trim().into(),
            origin: origin.into(),
            is_fixed: false,
        };
        self.apply(name, given)
    }

    /// Every setting with its value and, unless that is the default, its origin.
    pub fn describe(&self) -> impl Iterator<Item = (&'static Setting, &str, Option<&str>)> {
        SETTINGS
            .iter()
            .map(|setting| match self.given.get(setting.name) {
                Some(given) => (setting, given.text.as_str(), Some(given.origin.as_str())),
                None => (setting, setting.default, None),
            })
    }

    /// The values.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Sends the lines that the `log` setting asks for here, instead of to standard error. The sink
    /// is called on any thread, and must not call back into the object that logs.
    pub fn set_log(&mut self, sink: impl Fn(Level, &str) + Send + Sync + 'static) {
        self.sink = Some(Arc::new(sink));
    }

    /// Names the job's user, if not ourselves. Only that user's processes may connect, and files
    /// are made and removed with that user's rights.
    pub fn set_user(&mut self, uid: u32) {
        self.user = Some(uid);
    }

    /// An address of the hub's machine that is known to work, to be tried first.
    pub fn prefer_hub_address(&mut self, address: IpAddr) {
        self.hub_address = Some(address);
    }

    /// Promises a `rank_started` for every rank, so that ranks are told their neighbours' bindings.
    pub fn await_starts(&mut self) {
        self.awaits_starts = true;
    }

    /// Says what the ranks of the layout's program number `program` are started with.
    pub fn set_command_line(&mut self, program: u32, command_line: CommandLine) {
        self.command_lines.insert(program, command_line);
    }

    /// Says that a scheduler such as Slurm ends a job whose launcher or nodes are gone. Silence then
    /// ends the job only while a rank waits, and ranks that never join depend on nothing.
    pub fn rely_on_scheduler(&mut self) {
        self.relies_on_scheduler = true;
    }

    /// Names the job's temporary directory, which otherwise gets a random name.
    pub fn set_directory_name(&mut self, name: &str) {
        self.directory_name = Some(name.into());
    }

    /// Where a setting's value comes from, unless it is the default.
    pub(super) fn origin(&self, name: &str) -> Option<&str> {
        Some(&self.given.get(name)?.origin)
    }

    /// The names and values of the job-wide settings, for a node to pass to the hub.
    pub(super) fn job_settings(&self) -> Vec<(String, String)> {
        let mut settings = Vec::new();
        for (name, given) in &self.given {
            if self.relies_on_scheduler && JOB_WIDE.contains(name) && !given.is_fixed {
                settings.push((name.to_string(), given.text.clone()));
            }
        }
        settings
    }

    /// Those of them that a hub may take from a node.
    pub(super) fn adoptable_settings(&self) -> Vec<&'static Setting> {
        let is_fixed = |name| self.given.get(name).is_some_and(|given| given.is_fixed);
        let is_adoptable =
            |setting: &&Setting| JOB_WIDE.contains(&setting.name) && !is_fixed(setting.name);
        SETTINGS.iter().filter(is_adoptable).collect()
    }

    fn apply(&mut self, name: &str, given: Given) -> Result<()> {
        let Given { text, origin, .. } = &given;
        let refuse = |reason: String| invalid(one_line(&format!("{origin}: {reason}")));
        let Some(setting) = Setting::named(name) else {
            return Err(refuse(format!("there is no setting {name:?}")));
        };
        if let Err(error) = setting.apply(&mut self.settings, text) {
            let name = setting.name;
            return Err(refuse(format!("{text:?} is no value for {name}: {error}")));
        }
        self.given.insert(setting.name, given);
        Ok(())
    }

    /// A subscriber for our own events only: the process's is the host's to choose.
    pub(super) fn dispatch(&self) -> Option<Dispatch> {
        let targets: Targets = Some(&self.settings.log)
            .filter(|filter| !filter.is_empty())?
            .parse()
            .ok()?;
        // While only one subscriber exists, tracing asks whichever thread first reaches a log statement
        // whether it is wanted, and remembers a no. That thread may be serving a job without a log.
        static SECOND: OnceLock<Dispatch> = OnceLock::new();
        SECOND.get_or_init(|| Dispatch::new(tracing::subscriber::NoSubscriber::new()));
        let format = tracing_subscriber::fmt()
            .with_max_level(Level::TRACE)
            .with_level(false);
        let to_stderr: Sink =
            Arc::new(|level, line| _ = writeln!(std::io::stderr(), "rollcall: {level} {line}"));
        let log = Log {
            sink: self.sink.clone().unwrap_or(to_stderr),
            level: Level::INFO,
        };
        Some(Dispatch::new(
            format.with_writer(log).finish().with(targets),
        ))
    }
}

#[derive(Clone)]
struct Log {
    sink: Sink,
    level: Level,
}

impl MakeWriter<'_> for Log {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        self.clone()
    }

    fn make_writer_for(&self, metadata: &Metadata<'_>) -> Self {
        Self {
            level: *metadata.level(),
            ..self.clone()
        }
    }
}

impl Write for Log {
    /// The formatter writes each event in one call.
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        (self.sink)(self.level, &one_line(&String::from_utf8_lossy(line)));
        Ok(line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
