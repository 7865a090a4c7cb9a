//! The `url` source, which reads an export or the pages of an API. The read succeeds only if every
//! page does.

mod address;
mod client;
mod headers;
mod next_hint;
mod response;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use brine_runtime::config::Secret;
use brine_runtime::url::redact;
use serde_json::Value;

use self::client::{Client, follow};
use self::response::Response;
use super::readers::error::{Location, ReadError};
use super::readers::expression::Expression;
use super::readers::records::{Content, EMPTY_HINT, Emit, ParseOptions};

pub(crate) use self::address::Address;
pub(crate) use self::headers::HeaderValue;

/// The file extension of each format, by a word in its media type.
const EXTENSIONS: [(&str, &str); 5] =
    [("json", "json"), ("csv", "csv"), ("tab-separated", "tsv"), ("yaml", "yaml"), ("yml", "yaml")];

#[derive(Clone)]
pub(crate) struct UrlSource {
    pub(crate) address: Address,
    /// `USER:PASSWORD`, from the URL.
    pub(crate) credentials: Option<Secret>,
    pub(crate) headers: BTreeMap<String, HeaderValue>,
    pub(crate) next: Option<Expression>,
    pub(crate) options: ParseOptions,
    pub(crate) ca_file: Option<PathBuf>,
    /// For the whole read.
    pub(crate) timeout: Duration,
    /// Where the paths of the headers' files start.
    pub(crate) dir: PathBuf,
    /// Where a page is kept while it is read.
    pub(crate) scratch_dir: PathBuf,
}

impl UrlSource {
    pub(crate) fn read(&self, emit: &mut Emit<'_>) -> Result<(), ReadError> {
        let (client, mut count) = (Client::new(self)?, 0);
        // Each page has its own line 1, so records are located by their place among all.
        let emit: &mut Emit<'_> = &mut |id, packed, _| {
            count += 1;
            emit(id, packed, Location::record(count))
        };
        let (mut page_numbers, mut next) = (HashMap::new(), Some(self.address.clone()));
        while let Some(address) = next {
            let number = page_numbers.len() + 1;
            page_numbers.insert(address.clone(), number);
            let outcome = self.read_page(&client, address, number == 1, emit).and_then(|next| {
                match next.as_ref().and_then(|it| page_numbers.get(it)) {
                    Some(earlier) => fail(format!("it leads back to page {earlier}")),
                    None => Ok(next),
                }
            });
            next = outcome.map_err(|error| at_page(error, number, &client))?;
        }
        Ok(())
    }

    /// Emits a page's records, and returns the address of the next page.
    fn read_page(
        &self,
        client: &Client<'_>,
        address: Address,
        is_first: bool,
        emit: &mut Emit<'_>,
    ) -> Result<Option<Address>, ReadError> {
        let (response, address) = client.get(address)?;
        if is_markup(&response)? {
            return fail("it is HTML or XML, as a login page is; check `url` and `headers`");
        }
        let name = self.file_name(&response, &address);
        if self.options.read(&mut response.body()?, Some(&name), emit)? == Content::Blank {
            return fail(format!("it is empty; {EMPTY_HINT}"));
        }
        let link = self.next_link(&response, is_first)?;
        let next = link.map(|link| follow(&address, &link, "its next page")).transpose()?;

        // Without the secrets a server may list fewer records, and say nothing of it.
        let is_paged = !is_first || next.is_some();
        let is_foreign = |it: &&Address| it.origin != self.address.origin;
        match Some(&address).filter(is_foreign).or(next.as_ref().filter(is_foreign)) {
            Some(Address { origin, .. }) if is_paged && client.has_secrets() => fail(format!(
                "it leads to another origin, {origin}, which is not sent the headers and the \
                 credentials; correct the server's links, or `url`"
            )),
            _ => Ok(next),
        }
    }

    fn next_link(&self, response: &Response, is_first: bool) -> Result<Option<String>, ReadError> {
        let link = match &self.next {
            None => response.next_link().or_else(fail)?.map(str::to_owned),
            Some(next) if next.text.trim() == "empty" => return Ok(None),
            Some(next) => match self.options.evaluate(next, &mut response.body()?).as_deref() {
                Ok([] | [Value::Null | Value::Bool(false)]) => None,
                Ok([Value::String(link)]) => Some(link.clone()).filter(|it| !it.is_empty()),
                Ok(_) => {
                    return fail("`next` must give one link as text, or null on the last page");
                }
                Err(error) => return fail(format!("`next`: {error}")),
            },
        };
        if link.is_none()
            && is_first
            && let Some(select) = &self.options.select
        {
            let next = self.next.as_ref().map_or("", |it| &it.text);
            let expressions = format!("{} {next}", select.text);
            if let Some(hint) = next_hint::find(&mut response.body()?, &expressions) {
                return fail(hint);
            }
        }
        Ok(link)
    }

    /// A name from whose extension the page's format can be detected.
    fn file_name(&self, response: &Response, address: &Address) -> PathBuf {
        let media_type = response.header("content-type").unwrap_or_default().to_ascii_lowercase();
        let path = Path::new(address.path().trim_end_matches(".gz"));
        let is_yaml = path.extension().is_some_and(|it| it == "yaml" || it == "yml");
        match EXTENSIONS.iter().find(|(word, _)| media_type.contains(word)) {
            Some((_, extension)) => Path::new("page").with_extension(extension),
            // Any message in plain text would pass for YAML.
            None if self.options.select.is_some() && !is_yaml => "page.json".into(),
            None => path.into(),
        }
    }
}

/// Omits the credentials and the query, either of which may be secret.
impl fmt::Display for UrlSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "url {}", redact(&self.address.expose(None)))
    }
}

impl fmt::Debug for UrlSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

fn fail<T>(why: impl Into<String>) -> Result<T, ReadError> {
    Err(ReadError::Message(why.into()))
}

fn is_markup(response: &Response) -> Result<bool, ReadError> {
    let mut start = Vec::new();
    response.body()?.take(1024).read_to_end(&mut start)?;
    let start = String::from_utf8_lossy(&start);
    Ok(start.trim_start_matches('\u{feff}').trim_start().starts_with('<'))
}

/// Adds the page's number to an error, and removes secrets from it.
fn at_page(error: ReadError, number: usize, client: &Client<'_>) -> ReadError {
    let message = format!("page {number}: {}", client.hide_secrets(&error.to_string()));
    match error {
        ReadError::Aborted(_) => error,
        ReadError::Io(error) => std::io::Error::new(error.kind(), message).into(),
        ReadError::RetryAfter(wait, _) => ReadError::RetryAfter(wait, message),
        _ => ReadError::Message(message),
    }
}
