//! Builds the script for a host's `/bin/sh`. All of it goes by standard input: the login shell,
//! which may be of any kind, only has to run `/bin/sh`.
//!
//! The shell reports progress in lines that start with a marker, since a login may print anything:
//!
//! | After the marker | On | When |
//! | --- | --- | --- |
//! | Nothing | Both streams | It runs as the right user, and waits for the body. |
//! | A pid, or a refusal | Standard output | The command starts, or does not. |
//! | A status | Both streams | The command has ended. |

use anyhow::{Result, ensure};
use brine_system::command::{ProcessSpec, Program};

/// Selects the user's shell, or `/bin/sh` for a service account, whose shell refuses every command.
const USER_SHELL: &str = r#"case ${SHELL-} in
    *nologin | *false | '') brine_shell=/bin/sh;;
    *) brine_shell=$SHELL;;
esac"#;

/// Stops bash from reading its startup files again after login, as anything that they print would
/// mix with the command's output. Bash reads `~/.bashrc` if it is the first shell under `sshd`.
const NO_STARTUP_FILES: &str = "unset BASH_ENV; export SHLVL=2";

/// The flags that skip startup files in shells that read them at every start. Fish has had `-N`
/// since 3.3.
const USER_SHELL_FLAGS: &str = r#"case $brine_shell in
    *zsh | *csh) brine_flags=-f;;
    *fish) "$brine_shell" -N -c true </dev/null >/dev/null && brine_flags=-N;;
esac"#;

const CLEAN_ENV: &str = r#"for brine_name in $(env | sed -n 's/^\([A-Za-z_][A-Za-z0-9_]*\)=.*/\1/p')
do command unset "$brine_name"; done"#;

pub(super) struct Script {
    pub(super) marker: Vec<u8>,
    pub(super) preamble: String,
    pub(super) body: String,
}

impl Script {
    /// `sudo` is the user that the roster says to switch to.
    pub(super) fn new(spec: &ProcessSpec, sudo: Option<&str>) -> Result<Self> {
        let (script, print_marker) = Self::login(spec, sudo);
        let body = body(spec, &print_marker)?;
        ensure!(
            !body.contains('\0') && !script.preamble.contains('\0'),
            "an argument holds a NUL character, which cannot be sent over ssh"
        );
        Ok(Self { body, ..script })
    }

    /// A script of Brine's own, whose `lines` have the session's streams to themselves once they
    /// have called `report TEXT`, which prints a marker line.
    pub(super) fn streaming(variables: &[(&str, &str)], lines: &str, sudo: Option<&str>) -> Self {
        let (script, print_marker) = Self::login(&ProcessSpec::default(), sudo);
        let set = variables.iter().map(|(name, value)| format!("{name}={}\n", quote(value)));
        let set = String::from_iter(set);
        let body = format!("{{ report() {{ {print_marker} \"$1\"; }}\n{set}{lines}\nexit; }}\n");
        Self { body, ..script }
    }

    /// Returns a script without a body, and the command that prints its marker.
    fn login(spec: &ProcessSpec, sudo: Option<&str>) -> (Self, String) {
        let nonce = u64::from_le_bytes(brine_wire::random());
        // The marker is written with an escape, so that a process listing in the output never
        // contains it.
        let print_marker = format!(r"printf '\001brine-{nonce:016x}%s\n'");
        let mut preamble = format!("{print_marker} ''; {print_marker} '' >&2; exec /bin/sh");
        if spec.user.is_some() || spec.group.is_some() {
            preamble = as_user(spec.user.as_deref(), spec.group.as_deref(), &preamble);
        }
        if let Some(user) = sudo {
            preamble =
                format!("exec sudo -n -H -u {} /bin/sh -c {}", quote(user), quote(&preamble));
        }
        let marker = format!("\x01brine-{nonce:016x}").into_bytes();
        (Self { marker, preamble: preamble + "\n", body: String::new() }, print_marker)
    }
}

/// Wraps `then` to run as another user or group. Needs no `sudo` if the login already matches, or
/// is root and has `runuser`.
fn as_user(user: Option<&str>, group: Option<&str>, then: &str) -> String {
    let user = user.map_or(r#""$(id -un)""#.into(), quote);
    let is_group =
        group.map_or(String::new(), |to| format!(r#"&& [ "$(id -gn)" = {} ]"#, quote(to)));
    let group = group.map_or(String::new(), |to| format!("-g {}", quote(to)));
    format!(
        r#"if [ "$(id -un)" = {user} ] {is_group}; then set --
elif [ "$(id -u)" = 0 ] && command -v runuser >/dev/null; then set -- runuser -u {user} {group} --
else set -- sudo -n -H -u {user} {group} --
fi; exec "$@" /bin/sh -c {}"#,
        quote(then)
    )
}

/// Builds the body as one compound command, so that nothing runs until all of it has arrived.
/// `sshd` gives each session its own process group, and any further line of input kills that group.
/// End of input does not, so a command survives a broken connection.
fn body(spec: &ProcessSpec, print_marker: &str) -> Result<String> {
    let feed = match &spec.input {
        Some(text) => format!("printf %s {} |", quote(text)),
        None => "exec </dev/null;".into(),
    };
    let start = match spec.background {
        true => format!(r#""$@" </dev/null >/dev/null 2>&1 & {print_marker} $!"#),
        false => format!(r#"{print_marker} $$; exec "$@""#),
    };
    let (prepare, start) = (setup_lines(spec, print_marker)?, quote(&start));
    let errors = if spec.merge_stderr { 1 } else { 4 };
    Ok(format!(
        r#"{{ exec 3<&0 4>&2 2>/dev/null
(read -r brine_line <&3 && kill -s KILL 0) >/dev/null 4>&- &
brine_reaper=$!
{feed} (
{prepare}
exec /bin/sh -c {start} sh "$@" 2>&{errors} 3<&- 4>&-
)
brine_status=$?
kill $brine_reaper; {print_marker} $brine_status; {print_marker} $brine_status >&4; exit; }}
"#
    ))
}

/// Shell lines that set up the environment and leave the command's arguments in `$@`.
fn setup_lines(spec: &ProcessSpec, print_marker: &str) -> Result<String> {
    let or_fail = |why: String| format!("|| {{ {print_marker} {}; exit; }}", quote(&why));
    let mut lines = vec![USER_SHELL.to_owned(), USER_SHELL_FLAGS.into(), NO_STARTUP_FILES.into()];
    lines.push(match &spec.cwd {
        Some(cwd) => {
            let why = format!("`cwd` must be the absolute path of a directory, and {cwd:?} is not");
            ensure!(cwd.starts_with('/'), why);
            format!("cd {} {}", quote(cwd), or_fail(why))
        }
        None => "cd || cd /".into(),
    });
    lines.extend(spec.umask.map(|mask| format!("umask {mask:03o}")));
    lines.extend(spec.clean_env.then(|| CLEAN_ENV.into()));
    for (name, value) in &spec.env {
        let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let has_valid_start = name.starts_with(|c: char| !c.is_ascii_digit());
        ensure!(is_word && has_valid_start, "over ssh, `env` cannot have the name {name:?}");
        let why = format!("the host's shell does not let `env` set {name}");
        lines.push(format!("command export {name}={} {}", quote(value), or_fail(why)));
    }
    if let Some(first) = &spec.prepend_path {
        lines.push(format!(r#"export PATH={}:"${{PATH:-/usr/bin:/bin}}""#, quote(first)));
    }
    let (words, program) = match &spec.program {
        Program::Words(words) => {
            (Vec::from_iter(words.iter().map(|word| quote(word))).join(" "), words.first())
        }
        Program::Line { shell, line } => {
            let program =
                shell.as_deref().map_or(r#""$brine_shell" ${brine_flags-}"#.into(), quote);
            (format!("{program} -c {}", quote(line)), shell.as_ref())
        }
    };
    lines.push(format!("set -- {words}"));
    if let Some(program) = program {
        let why = format!("cannot run {program:?}: the host has no such program");
        lines.push(format!(r#"command -v -- "$1" >/dev/null {}"#, or_fail(why)));
    }
    Ok(lines.join("\n"))
}

pub(super) fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}
