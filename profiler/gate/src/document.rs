//! A TOML file that a person wrote, and errors that point into it.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

use crate::spelling;

const MAX_BYTES: u64 = 4 << 20;

pub(crate) type Key<'a> = Spanned<DeString<'a>>;
pub(crate) type Value<'a> = Spanned<DeValue<'a>>;

/// A configuration or a baseline cannot be used. The message names the file, the place and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

impl Error {
    pub(crate) fn about(path: &Path, problem: impl std::fmt::Display) -> Self {
        Self(format!("{}: {problem}", path.display()))
    }
}

pub(crate) struct Document {
    pub path: PathBuf,
    pub text: String,
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, Error> {
        let mut bytes = Vec::new();
        match File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                Err(Error::about(path, "no such file"))
            }
            Err(error) => Err(Error::about(path, error)),
            Ok(length) if length as u64 > MAX_BYTES => {
                Err(Error::about(path, "it is larger than 4 MiB"))
            }
            Ok(_) => {
                let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
                let text = text.replace("\r\n", "\n").replace('\r', "\n");
                Ok(Self { path: path.to_owned(), text })
            }
        }
    }

    pub fn parse(&self) -> Result<DeTable<'_>, Error> {
        let parsed = DeTable::parse(&self.text).map(Spanned::into_inner);
        parsed.map_err(|error| self.at(error.span().map_or(0, |span| span.start), error.message()))
    }

    /// An error at a key or a value.
    pub fn error<T>(&self, item: &Spanned<T>, problem: impl AsRef<str>) -> Error {
        self.at(item.span().start, problem.as_ref())
    }

    /// `file:line:column` for a key or a value.
    pub fn position<T>(&self, item: &Spanned<T>) -> String {
        self.position_of(item.span().start)
    }

    pub fn unknown_key<'a>(
        &self,
        key: &Key<'_>,
        known: impl IntoIterator<Item = &'a str>,
    ) -> Error {
        self.error(key, spelling::unknown("key", key.get_ref(), known))
    }

    pub fn table<'v, 'a>(
        &self,
        key: &Key<'_>,
        value: &'v Value<'a>,
    ) -> Result<&'v DeTable<'a>, Error> {
        value.get_ref().as_table().ok_or_else(|| self.wrong(key, value, "it must be a table"))
    }

    pub fn string<'v>(&self, key: &Key<'_>, value: &'v Value<'_>) -> Result<&'v str, Error> {
        value.get_ref().as_str().ok_or_else(|| self.wrong(key, value, "it must be a string"))
    }

    /// The items of an array, or a value that stands alone.
    pub fn items<'v, 'a>(&self, value: &'v Value<'a>) -> &'v [Value<'a>] {
        value.get_ref().as_array().map_or(std::slice::from_ref(value), |items| items)
    }

    /// A number, or a string such as a size, through `read`.
    pub fn quantity(
        &self,
        key: &Key<'_>,
        value: &Value<'_>,
        read: impl Fn(&str) -> Result<f64, String>,
    ) -> Result<f64, Error> {
        let text = match value.get_ref() {
            DeValue::String(text) => text.to_string(),
            DeValue::Float(number) => number.as_str().to_owned(),
            DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
                .map(|n| n.to_string())
                .unwrap_or_default(),
            _ => String::new(),
        };
        read(&text).map_err(|problem| self.wrong(key, value, &problem))
    }

    pub fn wrong(&self, key: &Key<'_>, value: &Value<'_>, problem: &str) -> Error {
        self.error(value, format!("`{}`: {problem}", key.get_ref()))
    }

    fn at(&self, offset: usize, problem: &str) -> Error {
        Error(format!("{}: {}", self.position_of(offset), problem.trim_end()))
    }

    fn position_of(&self, offset: usize) -> String {
        let before = &self.text[..self.text.floor_char_boundary(offset)];
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        format!("{}:{}:{column}", self.path.display(), before.matches('\n').count() + 1)
    }
}
