//! Answers an agent's questions, with only what its own run may have.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use brine_runtime::secrets;
use brine_sls::tree::Content;
use brine_states::Url;
use brine_wire::minion::files::PIECE_BYTES;
use brine_wire::value::{Value, to_value};

use super::grants::Grants;
use crate::client::{CompiledPillar, FileServer};
use crate::exec::{BlockingContext, pillar};
use crate::resources::agent::protocol::{FileAnswer, MAX_FILES, PillarAnswer, Question};
use crate::states::runtime::fire_event;

/// The approximate limit on the files in one answer.
const ANSWER_BYTES: usize = 4 * PIECE_BYTES;

/// The waste of a repeated or refused question, other than for one small file.
const WASTE: u32 = 50;

const MAX_EVENT_NAME_BYTES: usize = 1024;

#[derive(Default)]
pub(super) struct Answers {
    pub(super) grants: Grants,
    /// How many more events the run's states can send.
    pub(super) events: usize,
    pub(super) pillarenv: Option<String>,
    /// The cost of the useless questions since it was last taken.
    pub(super) waste: u32,
    /// Opened on demand, outside a state run.
    files: Option<Arc<FileServer>>,
    pillar: Option<Arc<CompiledPillar>>,
    asked: HashSet<blake3::Hash>,
    /// The large file that is being sent.
    open: Option<(Url, Content)>,
}

impl Answers {
    /// Returns the answer, and the bytes that go with it.
    pub(super) fn answer(
        &mut self,
        ctx: &BlockingContext,
        question: Question,
    ) -> Result<(Value, Vec<u8>)> {
        let is_counted = !matches!(question, Question::Files(_) | Question::Event { .. });
        if is_counted && !self.is_new(&to_value(&question)?.to_string()) {
            self.waste += WASTE;
        }
        let mut bytes = Vec::new();
        let answer = self.find(ctx, question, &mut bytes);
        self.waste += if answer.is_err() { WASTE } else { 0 };
        Ok((answer?, bytes))
    }

    fn find(
        &mut self,
        ctx: &BlockingContext,
        question: Question,
        bytes: &mut Vec<u8>,
    ) -> Result<Value> {
        Ok(match question {
            Question::Environments => {
                let files = self.files(ctx)?;
                let all = files.environments().map(|name| (name, files.revision(name)));
                to_value(Vec::from_iter(all))?
            }
            Question::Files(urls) => to_value(self.small_files(ctx, &urls, bytes)?)?,
            Question::Piece { url, offset } => {
                if self.open.as_ref().is_none_or(|(open, _)| *open != url) {
                    let content = self.content(ctx, &url)?.context("there is no such file")?;
                    (self.open, self.waste) = (Some((url, content)), self.waste + 1);
                }
                let (_, content) = self.open.as_ref().expect("it was opened");
                let is_piece =
                    offset.is_multiple_of(PIECE_BYTES as u64) && offset <= content.size()?;
                ensure!(is_piece, "the file has no such piece");
                *bytes = content.piece(offset)?;
                Value::Null
            }
            Question::List(environment) => {
                let files = self.files(ctx)?;
                ensure!(files.revision(&environment).is_some(), "there is no such environment");
                let mut all = files.tree(&environment)?.list()?.to_vec();
                all.retain(|path| {
                    self.grants.has(&Url { environment: environment.clone(), path: path.clone() })
                });
                to_value(all)?
            }
            Question::Entries(url) => {
                let files = self.check(ctx, &url)?;
                let mut all = Vec::from_iter(files.tree(&url.environment)?.entries(&url.path)?);
                all.retain(|(path, _)| self.grants.has(&Url { path: path.clone(), ..url.clone() }));
                self.waste += u32::from(all.is_empty());
                to_value(all)?
            }
            Question::Pillar { environment } => {
                let is_own = environment.is_none() || environment == self.pillarenv;
                ensure!(is_own, "a host gets only the pillar environment of its run");
                let CompiledPillar { values, revision } = Arc::unwrap_or_clone(self.pillar(ctx)?);
                let secrets = secrets::within(&values.clone().into());
                to_value(PillarAnswer { values, revision, secrets })?
            }
            Question::Event { name, result } => {
                self.events = self.events.checked_sub(1).context("no state has `fire_event`")?;
                fire_event(ctx, &name[..name.floor_char_boundary(MAX_EVENT_NAME_BYTES)], &result)?;
                Value::Null
            }
        })
    }

    fn small_files(
        &mut self,
        ctx: &BlockingContext,
        urls: &[Url],
        bytes: &mut Vec<u8>,
    ) -> Result<Vec<FileAnswer>> {
        ensure!((1..=MAX_FILES).contains(&urls.len()), "a request is for up to {MAX_FILES} files");
        self.files(ctx)?.prefetch(urls.iter().filter(|url| self.grants.has(url)).cloned());
        let mut answers = Vec::new();
        for url in urls {
            let answer = self.content(ctx, url).and_then(|content| match content {
                None => Ok(FileAnswer::Absent),
                Some(content) if content.size()? >= PIECE_BYTES as u64 => Ok(FileAnswer::Large),
                Some(content) => {
                    let piece = content.piece(0)?;
                    bytes.extend(&piece);
                    Ok(FileAnswer::Small(piece.len()))
                }
            });
            let answer = answer.unwrap_or_else(|why| FileAnswer::Failed(format!("{why:#}")));
            let is_sent = matches!(answer, FileAnswer::Small(_) | FileAnswer::Large);
            let is_useful = is_sent && self.is_new(&url.to_string());
            self.waste += u32::from(!is_useful);
            answers.push(answer);
            if bytes.len() >= ANSWER_BYTES {
                break;
            }
        }
        Ok(answers)
    }

    fn content(&mut self, ctx: &BlockingContext, url: &Url) -> Result<Option<Content>> {
        self.check(ctx, url)?.tree(&url.environment)?.content(&url.path)
    }

    fn check(&mut self, ctx: &BlockingContext, url: &Url) -> Result<Arc<FileServer>> {
        let files = self.files(ctx)?;
        ensure!(
            self.grants.allows(url, &files),
            "the host may not read {url}, which its states and templates do not name literally; \
             add it to the source's `extra_filerefs`"
        );
        Ok(files)
    }

    fn files(&mut self, ctx: &BlockingContext) -> Result<Arc<FileServer>> {
        match (&ctx.call_ctx.snapshot, &self.files) {
            (Some(run), _) => Ok(run.files.clone()),
            (None, Some(files)) => Ok(files.clone()),
            (None, None) => Ok(self.files.insert(Arc::new(ctx.open_files()?)).clone()),
        }
    }

    /// In a state run, each question after the first is for `reload_pillar`.
    fn pillar(&mut self, ctx: &BlockingContext) -> Result<Arc<CompiledPillar>> {
        match (&ctx.call_ctx.snapshot, &self.pillar) {
            (None, Some(known)) => return Ok(known.clone()),
            (Some(_), Some(_)) => ctx.reload_pillar()?,
            (_, None) => {}
        }
        Ok(self.pillar.insert(ctx.wait(pillar::fresh(&ctx.call_ctx, None))?).clone())
    }

    fn is_new(&mut self, question: &str) -> bool {
        self.asked.insert(blake3::hash(question.as_bytes()))
    }
}
