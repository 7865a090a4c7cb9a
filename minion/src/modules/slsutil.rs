//! The `slsutil.*` functions that need more than a template's own values.

use anyhow::{Context, Result, ensure};
use brine_runtime::config::OneOrMany;
use brine_runtime::function::{Function, Return};
use brine_runtime::python;
use brine_runtime::terminal::wrap;
use brine_wire::value::Value;
use serde::Deserialize;

use crate::exec::{CallContext, functions};

functions! {
    impl Banner, Boolstr, DirExists, FileExists, Findup;
}

#[derive(Deserialize)]
struct Banner {
    width: Option<u8>,
    commentchar: Option<String>,
    borderchar: Option<char>,
    blockstart: Option<String>,
    blockend: Option<String>,
    title: Option<String>,
    text: Option<String>,
    #[serde(default)]
    newline: bool,
}

impl Function<CallContext, Return> for Banner {
    const NAME: &str = "slsutil.banner";
    const HELP: &str = "Returns a comment in a frame, for the top of a managed file.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let left = self.commentchar.as_deref().unwrap_or("#").trim_end();
        let right = left.trim();
        let frame = left.chars().count() + right.chars().count();
        let room = usize::from(self.width.unwrap_or(72)).saturating_sub(frame + 2);
        ensure!(room > 0, "`width` leaves no room for text");
        let border =
            format!("{left}{}{right}", self.borderchar.unwrap_or('#').to_string().repeat(room + 2));
        let framed = |text: &str| format!("{left} {text:room$} {right}");
        let title = self.title.as_deref().unwrap_or("THIS FILE IS MANAGED BY BRINE");
        let text =
            self.text.as_deref().unwrap_or("Changes made here are lost at the next state run.");

        let mut lines =
            Vec::from_iter(self.blockstart.into_iter().chain([border.clone(), framed("")]));
        lines.extend(wrap(title, room).iter().map(|line| framed(&format!("{line:^room$}"))));
        lines.push(framed(""));
        lines.extend(wrap(text, room).iter().map(|line| framed(line)));
        lines.extend([border].into_iter().chain(self.blockend));
        Ok(Return::ok(lines.join("\n") + if self.newline { "\n" } else { "" }))
    }
}

#[derive(Deserialize)]
struct Boolstr {
    value: Value,
    r#true: Option<String>,
    r#false: Option<String>,
}

impl Function<CallContext, Return> for Boolstr {
    const NAME: &str = "slsutil.boolstr";
    const HELP: &str =
        "Returns `true` or `false` as a string, or the string given in the argument of that name.";

    async fn run(self, _: CallContext) -> Result<Return> {
        let is_true = python::is_true(&self.value);
        let word = if is_true { self.r#true } else { self.r#false };
        Ok(Return::ok(word.unwrap_or_else(|| is_true.to_string())))
    }
}

#[derive(Deserialize)]
struct FileExists {
    path: String,
    saltenv: Option<String>,
}

impl Function<CallContext, Return> for FileExists {
    const NAME: &str = "slsutil.file_exists";
    const HELP: &str = "Returns whether the state tree has a file.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            Ok(Return::ok(
                ctx.list_files(self.saltenv)?.iter().any(|file| file.as_str() == self.path),
            ))
        })
        .await
    }
}

#[derive(Deserialize)]
#[serde(transparent)]
struct DirExists(FileExists);

impl Function<CallContext, Return> for DirExists {
    const NAME: &str = "slsutil.dir_exists";
    const HELP: &str = "Returns whether the state tree has a directory with a file in it.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            let prefix = format!("{}/", self.0.path.trim_end_matches('/'));
            Ok(Return::ok(
                ctx.list_files(self.0.saltenv)?
                    .iter()
                    .any(|file| file.as_str().starts_with(&prefix)),
            ))
        })
        .await
    }
}

#[derive(Deserialize)]
struct Findup {
    startpath: String,
    filenames: OneOrMany<String>,
    saltenv: Option<String>,
}

impl Function<CallContext, Return> for Findup {
    const NAME: &str = "slsutil.findup";
    const HELP: &str = "Returns the path of the nearest file with one of these names, in a \
        directory of the state tree or above it.";

    async fn run(self, ctx: CallContext) -> Result<Return> {
        ctx.blocking(move |ctx| {
            let (files, OneOrMany(names)) = (ctx.list_files(self.saltenv)?, &self.filenames);
            let dirs = std::path::Path::new(&self.startpath).ancestors();
            let mut paths = dirs.flat_map(|dir| names.iter().map(|name| dir.join(name)));
            let found =
                paths.find(|path| files.iter().any(|file| path.as_os_str() == file.as_str()));
            let found = found.with_context(|| {
                format!("none of {names:?} is in or above {:?}", self.startpath)
            })?;
            Ok(Return::ok(found.to_string_lossy()))
        })
        .await
    }
}
