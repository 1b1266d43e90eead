//! The library's settings as flags.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use rollcall::Config;
use rollcall::{SETTINGS, Setting};

/// The settings that were given on the command line.
#[derive(Default)]
pub struct SettingFlags(pub Vec<(&'static Setting, String)>);

impl SettingFlags {
    /// Lays them over what the environment said.
    pub fn apply(&self, config: &mut Config) -> rollcall::Result<()> {
        for (setting, value) in &self.0 {
            config.set_from(&format!("--{}", flag(setting)), setting.name, value)?;
        }
        Ok(())
    }
}

fn flag(setting: &Setting) -> String {
    match setting.name {
        // To mpirun's users, --timeout is the job's time limit.
        "timeout" => "node-timeout".into(),
        name => name.replace('_', "-"),
    }
}

impl Args for SettingFlags {
    fn augment_args(command: Command) -> Command {
        command.args(SETTINGS.iter().map(|setting| {
            let default = match (setting.name, setting.default) {
                // Here the launcher's default is not the library's.
                ("kill_on_bad_exit", _) => "=yes".into(),
                ("thread", _) => "=no".into(),
                (_, "") => String::new(),
                (_, default) => format!("={default}"),
            };
            let help = format!("{} [{}{default}]", setting.help, setting.variable());
            let argument = Arg::new(flag(setting))
                .long(flag(setting))
                .help(help)
                .help_heading("Settings");
            match setting.default {
                "yes" | "no" => argument
                    .value_name("yes|no")
                    .num_args(0..=1)
                    .require_equals(true)
                    .default_missing_value("yes"),
                _ => argument.value_name("VALUE"),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for SettingFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = |setting| Some((setting, matches.get_one::<String>(&flag(setting))?.clone()));
        Ok(Self(SETTINGS.iter().filter_map(given).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
