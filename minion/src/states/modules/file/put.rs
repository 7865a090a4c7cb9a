//! Brings one file to a given content, owner and mode.

use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use brine_common::config::OneOrMany;
use brine_common::stored;
use brine_common::tree::Content;
use brine_wire::value::{Map, Value, json};
use serde::Deserialize;

use super::{HIDDEN, in_order, new_place, report};
use crate::filesystem::{
    Absolute, Access, Draft, Kind, Link, Mode, Place, Status, difference, is_same, pour,
    temporary_file,
};
use crate::functions::{Tool, split_words};
use crate::states::{Context, Outcome};

#[derive(Default)]
pub(super) struct Put<'a> {
    pub(super) access: Access,
    pub(super) makedirs: bool,
    pub(super) dir_mode: Option<Mode>,
    pub(super) backup: Keep,
    pub(super) hides_changes: bool,
    pub(super) new_file_diff: bool,
    pub(super) check: Check<'a>,
}

/// A file as it is before anything is done.
pub(super) struct Target<'a> {
    path: &'a Path,
    link: Link,
    found: Option<(Place, Status)>,
}

impl<'a> Target<'a> {
    pub(super) fn new(path: &'a Path, link: Link) -> Result<Self> {
        let found = Place::existing(path, link)?;
        match found.as_ref().map(|(_, status)| status.kind) {
            None | Some(Kind::RegularFile | Kind::Symlink) => Ok(Self { path, link, found }),
            Some(Kind::Directory) => bail!("{} is a folder", path.display()),
            Some(_) => bail!("{} is not a regular file", path.display()),
        }
    }

    pub(super) fn exists(&self) -> bool {
        self.found.is_some()
    }

    pub(super) fn content(&self) -> Result<Option<Content>> {
        let file = self.found.as_ref().filter(|(_, status)| status.kind == Kind::RegularFile);
        file.map(|(place, _)| place.open().map(Content::File)).transpose()
    }

    /// The outcome for `create: False`.
    pub(super) fn left_out(&self) -> Outcome {
        Outcome::unchanged(format!(
            "File {} is not present, and is not to be created",
            self.path.display()
        ))
    }
}

impl Put<'_> {
    /// Without `wanted` the content is left, and that of a new file is empty.
    pub(super) fn apply(
        &self,
        target: &Target<'_>,
        wanted: Option<&Content>,
        context: &Context<'_>,
    ) -> Result<Outcome> {
        let changes = match &target.found {
            Some((place, status)) => self.update(place, status, wanted, context)?,
            None => self.create(target, wanted, context)?,
        };
        let subject = format!("File {}", target.path.display());
        Ok(match changes.is_empty() {
            true => in_order(&subject),
            false => report(context, &subject, "updated", changes),
        })
    }

    fn update(
        &self,
        place: &Place,
        status: &Status,
        wanted: Option<&Content>,
        context: &Context<'_>,
    ) -> Result<Map> {
        let diff = match wanted {
            None => None,
            Some(_) if status.kind == Kind::Symlink => {
                Some("Replace symbolic link with regular file".into())
            }
            Some(wanted) => {
                let old = Content::File(place.open()?);
                (!is_same(&old, wanted)?).then(|| self.diff(&old, wanted)).transpose()?
            }
        };
        let access_changes = self.access.changes(status);
        match wanted.filter(|_| diff.is_some()) {
            _ if context.test => {}
            Some(wanted) => self.write(place, wanted, context)?,
            None if access_changes.is_empty() => {}
            None => self.access.impose(place)?,
        }
        let diff = diff.map(|diff| ("diff".into(), diff.into()));
        Ok(diff.into_iter().chain(access_changes).collect())
    }

    fn create(
        &self,
        target: &Target<'_>,
        wanted: Option<&Content>,
        context: &Context<'_>,
    ) -> Result<Map> {
        let (empty, name) = (Content::Bytes([].into()), target.path.display());
        let (key, what) = match wanted {
            Some(wanted) if self.new_file_diff && !is_same(&empty, wanted)? => {
                ("diff", self.diff(&empty, wanted)?)
            }
            _ if context.test => ("newfile", name.to_string()),
            Some(_) => ("diff", "New file".into()),
            None => ("new", format!("file {name} created")),
        };
        let mut changes = Map::from_iter([(key.to_owned(), what.into())]);
        if !context.test {
            let dir_mode = self.dir_mode.or(self.access.mode.map(Mode::of_its_folder));
            let folders = self.makedirs.then(|| self.access.with_mode(dir_mode));
            let place = new_place(target.path, target.link, folders)?;
            self.write(&place, wanted.unwrap_or(&empty), context)?;
            for (key, owner) in [("user", &self.access.user), ("group", &self.access.group)] {
                changes.extend(owner.as_ref().map(|owner| (key.to_owned(), json!(owner.name))));
            }
            let mode = self.access.mode.unwrap_or_else(Mode::of_new_file);
            changes.insert("mode", mode.to_string().into());
        }
        Ok(changes)
    }

    fn diff(&self, old: &Content, new: &Content) -> Result<String> {
        if self.hides_changes { Ok(HIDDEN.into()) } else { difference(old, new) }
    }

    fn write(&self, place: &Place, content: &Content, context: &Context<'_>) -> Result<()> {
        let draft = Draft::new(place, content)?;
        self.check.run(&draft, content, context)?;
        if self.backup == Keep::OnMinion && place.kind()? == Some(Kind::RegularFile) {
            back_up(place, context).context("cannot keep a backup")?;
        }
        draft.install(&self.access)
    }
}

/// The `backup` argument of a state that writes a whole file.
#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(try_from = "Value")]
pub(super) enum Keep {
    #[default]
    Nowhere,
    OnMinion,
}

impl TryFrom<Value> for Keep {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        match value {
            _ if value == "minion" => Ok(Self::OnMinion),
            _ if value == "" || value == false => Ok(Self::Nowhere),
            _ => Err("only `minion` and False are supported"),
        }
    }
}

fn back_up(place: &Place, context: &Context<'_>) -> Result<()> {
    let data = &context.work.host.config.paths.data;
    let folder = data.join("file_backup");
    stored::private_dir(data).and_then(|()| stored::private_dir(&folder))?;
    let mut path = folder.into_os_string();
    path.push(place.path());
    path.push(jiff::Timestamp::now().strftime("_%Y-%m-%dT%H:%M:%S%.6fZ").to_string());
    let backup = new_place(path.as_ref(), Link::Itself, Some(Access::default()))?;
    place.copy_into(&backup, &Access::default())
}

/// `check_cmd`, `tmp_dir` and `tmp_ext`.
#[derive(Default)]
pub(super) struct Check<'a> {
    commands: &'a [String],
    folder: Option<&'a Path>,
    ending: &'a str,
}

impl<'a> Check<'a> {
    pub(super) fn new(
        commands: &'a Option<OneOrMany<String>>,
        folder: &'a Option<Absolute>,
        ending: &'a str,
    ) -> Self {
        let commands = commands.as_ref().map_or(&[][..], |commands| &commands.0);
        Self { commands, folder: folder.as_deref(), ending }
    }

    pub(super) fn programs(&self) -> Result<Vec<Tool>> {
        let mut programs = Vec::new();
        for command in self.commands {
            let mut words = split_words(command).context("argument `check_cmd`")?.into_iter();
            programs.extend(words.next().map(|program| Tool::new(&program).args(words)));
        }
        Ok(programs)
    }

    fn run(&self, draft: &Draft<'_>, content: &Content, context: &Context<'_>) -> Result<()> {
        let programs = self.programs()?;
        let wants_copy = self.folder.is_some() || !self.ending.is_empty();
        // A draft with a chosen ending might be taken for configuration, so a copy gets that.
        let copy = (wants_copy && !programs.is_empty()).then(|| self.copy(content)).transpose()?;
        let path = copy.as_ref().map_or(draft.path(), |copy| copy.path());
        for program in programs {
            let ran = context.work.run(program.arg(path.to_string_lossy()));
            let ran = ran.context("check_cmd execution failed")?;
            let said = [&*ran.stdout, &ran.stderr].into_iter().filter(|text| !text.is_empty());
            let said = String::from_iter(said.flat_map(|text| ["\n", text]));
            ensure!(ran.succeeded(), "check_cmd execution failed{said}");
        }
        Ok(())
    }

    fn copy(&self, content: &Content) -> Result<tempfile::NamedTempFile> {
        let folder = self.folder.map_or_else(std::env::temp_dir, Path::to_owned);
        let mut copy = temporary_file(&folder, self.ending)?;
        pour(content, &mut copy).map(|()| copy)
    }
}
