//! Decides which names of variables, keys and flags denote credentials.

use super::scan::Context;

/// A word that ends in one of these names a credential.
const CREDENTIAL_SUFFIXES: &str = "password passwd passphrase secret credential credentials authorization \
                       cookie apikey accesskey secretkey apitoken accesstoken authtoken hftoken";
/// `key` or `token` after one of these names a credential.
const ISSUERS: &str = "access account api app auth aws bearer bot client encryption gh github \
                       gitlab hf hub huggingface license master openai private refresh session \
                       signing slack wandb";
/// A name that ends in one of these may be a credential's, depending on the value.
const AMBIGUOUS_WORDS: &str = "token key auth pass pat pw pwd sig signature";
/// After one of these, an ambiguous word is a term of a model or a table, not a credential.
const MODEL_TERMS: &str = "audio backward bos cache class cls dict end eos first forward group \
                           image initializer input label lang last mask metric monitor next \
                           output pad per placeholder query sep sort sos special start stop tag \
                           target text two unk video";
/// A name that ends in one of these says something about a credential, and holds none.
const METADATA_WORDS: &str = "count dim dir env field file header id ids idx index len length limit method \
                     mode name names path prefix size stdin type url var";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Name {
    /// Any value under this name is a credential.
    Certain,
    /// It ends in `token`, which language models use too.
    Token,
    /// It ends in `key`, or in a word as ambiguous.
    Possible,
}

impl Name {
    pub fn of(name: &str) -> Option<Self> {
        let words = words(name);
        let is_in = |list: &str, word: &str| list.split(' ').any(|each| each == word);
        let (last, earlier) = words.split_last()?;
        if is_in(METADATA_WORDS, last) || name.starts_with("--no-") || name.starts_with("--no_") {
            return None;
        }
        let is_issued =
            |pair: &[String]| is_in(ISSUERS, &pair[0]) && is_in("key keys token tokens", &pair[1]);
        if words
            .iter()
            .any(|word| CREDENTIAL_SUFFIXES.split(' ').any(|ending| word.ends_with(ending)))
            || words.windows(2).any(is_issued)
        {
            return Some(Self::Certain);
        }
        let is_model_term = earlier.last().is_some_and(|word| is_in(MODEL_TERMS, word));
        (is_in(AMBIGUOUS_WORDS, last) && !is_model_term).then_some(if last == "token" {
            Self::Token
        } else {
            Self::Possible
        })
    }

    /// Whether `value`, given under such a name, is to be masked.
    pub fn should_mask(self, value: &str, context: Context) -> bool {
        let is_special_token = value.starts_with(['<', '[']) || value.starts_with("##");
        let is_switch = ["true", "false", "none"].iter().any(|it| value.eq_ignore_ascii_case(it));
        let is_small_number = value.len() < 6 && value.parse::<f64>().is_ok();
        let is_one_long_word = value.len() >= 8 && !value.contains(char::is_whitespace);
        match (self, context) {
            _ if value.is_empty() || is_switch => false,
            (Self::Certain, _) => true,
            _ if is_special_token || is_small_number => false,
            // `PWD` is a folder as well as a password.
            (Self::Possible, _) if value.starts_with('/') && is_plain(value) => false,
            (_, Context::Command) => true,
            (Self::Token, Context::Source) => is_one_long_word,
            (Self::Possible, Context::Source) => is_one_long_word && !is_plain(value),
        }
    }
}

/// Whether it reads as a name or a path: lower-case words, with a small number here and there.
pub(super) fn is_plain(value: &str) -> bool {
    let is_word = |word: &str| {
        let digits = word.bytes().filter(u8::is_ascii_digit).count();
        digits <= 3
            && word.len() <= 16
            && word.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9'))
    };
    value.split(['_', '.', '/', '-']).all(is_word)
}

/// The words of a name in any style, in lower case and without their numbers.
fn words(name: &str) -> Vec<String> {
    let (mut words, mut previous) = (Vec::<String>::new(), ' ');
    for character in name.chars() {
        if character.is_ascii_alphabetic() {
            let starts_camel_case_word =
                previous.is_ascii_lowercase() && character.is_ascii_uppercase();
            let continues_word = previous.is_ascii_alphabetic() && !starts_camel_case_word;
            match words.last_mut() {
                Some(word) if continues_word => word.push(character.to_ascii_lowercase()),
                _ => words.push(character.to_ascii_lowercase().into()),
            }
        }
        previous = character;
    }
    words
}
