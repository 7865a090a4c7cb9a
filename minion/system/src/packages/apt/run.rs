//! Builds the `apt-get` commands that change the host.

use crate::command::SystemCommand;
use crate::packages::Options;
use crate::packages::run::detached;

const NONINTERACTIVE_ENV: [(&str, &str); 4] = [
    ("DEBIAN_FRONTEND", "noninteractive"),
    ("APT_LISTBUGS_FRONTEND", "none"),
    ("APT_LISTCHANGES_FRONTEND", "none"),
    ("UCF_FORCE_CONFFOLD", "1"),
];

/// Stops apt from treating an unknown name that contains `.` or `+` as a regular expression.
pub(super) const NO_REGEXES: &str = "-oAPT::Cmd::Pattern-Only=true";

/// A shell hook that holds each package matching a line of `$BRINE_HOLDS`.
const HOLD_HOOK: &str = "dpkg-query -Wf '${Package}:${Architecture}\\n\
    ${Package}:${Architecture} ${db:Status-Status} ${Version}\\n' \
    | grep -Fx -e \"$BRINE_HOLDS\" | sed 's/ .*//; s/$/ hold/' | dpkg --set-selections";

/// dpkg releases the hold on a package that it installs, so apt sets `holds` afterwards, while it
/// still has the lock. Each is `NAME:ARCH`, or `NAME:ARCH installed VERSION` to hold a package only
/// if it has reached that state.
pub(super) fn apt_get(args: &[String], holds: &[String], options: &Options) -> SystemCommand {
    let mut command = detached(options).args(["apt-get", "-q", "-y", NO_REGEXES]);
    command =
        NONINTERACTIVE_ENV.iter().fold(command, |command, (name, value)| command.env(name, value));
    command = command.env("BRINE_HOLDS", &holds.join("\n")).env("BRINE_HOLD_HOOK", HOLD_HOOK);
    if !holds.is_empty() {
        command = command.arg("-oDPkg::Post-Invoke::=printenv BRINE_HOLD_HOOK | sh");
    }
    command.args(args)
}

pub(super) fn flags(options: &Options) -> Vec<String> {
    let conffiles: &[_] = if options.force_conf_new { &["new"] } else { &["def", "old"] };
    let mut flags =
        Vec::from_iter(conffiles.iter().map(|it| format!("-oDPkg::Options::=--force-conf{it}")));
    flags.extend(default_release(options));
    flags.extend(options.install_recommends.map(|it| format!("-oAPT::Install-Recommends={it}")));
    flags.extend(options.skip_verify.then(|| "--allow-unauthenticated".into()));
    flags.extend(options.force_yes.then(|| "--force-yes".into()));
    flags.extend(options.reinstall.then(|| "--reinstall".into()));
    flags.extend(options.downloadonly.then(|| "--download-only".into()));
    flags
}

pub(super) fn default_release(options: &Options) -> Option<String> {
    options.only_repository().map(|release| format!("-oAPT::Default-Release={release}"))
}
