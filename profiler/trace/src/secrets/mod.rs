//! Masks what looks like a credential in a command line or in source.
//!
//! A value counts as a credential because of its name or of its own format. Masking too much costs
//! a reader little, so a doubtful value is masked.
//!
//! ```
//! let masked = dltop_trace::secrets::mask_source("login(token='hunter2hunter2')");
//! assert_eq!(masked.as_deref(), Some("login(token='**************')"));
//! ```

mod forms;
mod names;
mod scan;

use crate::Record;
use names::Name;
use scan::Context;

const MASK: &str = "***";
const MAX_LIST_ITEMS: usize = 32;

/// Masks the credentials in a record, and returns whether it had any.
#[inline]
pub fn mask(record: &mut Record) -> bool {
    let text = match record {
        Record::Process(process) => return mask_command(&mut process.command),
        Record::SessionBegin(begin) => return mask_command(&mut begin.command),
        Record::Source(source) => &mut source.text,
        Record::Name(name) if name.text.contains("://") => &mut name.text,
        _ => return false,
    };
    let Some(masked) = mask_source(text) else { return false };
    *text = masked.into();
    true
}

/// `text` with a `*` for each byte of each credential, so that lines and columns stay as they are.
/// `None` if there is nothing to mask.
pub fn mask_source(text: &str) -> Option<String> {
    let ranges = scan::find(text, Context::Source);
    if ranges.is_empty() {
        return None;
    }
    let mut bytes = text.as_bytes().to_vec();
    for range in ranges {
        bytes[range].iter_mut().filter(|byte| **byte != b'\n').for_each(|byte| *byte = b'*');
    }
    Some(String::from_utf8_lossy(&bytes).into_owned()).filter(|masked| masked != text)
}

/// Replaces each credential in a command line with `***`, and returns whether it had any.
pub fn mask_command(words: &mut [String]) -> bool {
    let mut has_masked = false;
    for at in (0..words.len()).rev() {
        let masked = mask_word(naming_word(&words[..at]), &words[at]);
        has_masked |= masked != words[at];
        words[at] = masked;
    }
    has_masked
}

/// The word that names the value after `earlier`: a recent flag that takes a list of keys, or else
/// the last word.
fn naming_word(earlier: &[String]) -> &str {
    let flag = earlier.iter().rev().take(MAX_LIST_ITEMS).find(|word| word.starts_with('-'));
    let list = flag.filter(|flag| {
        ["keys", "tokens", "secrets"].iter().any(|plural| flag.ends_with(plural))
            && Name::of(flag) == Some(Name::Certain)
    });
    list.or(earlier.last()).map_or("", String::as_str)
}

fn mask_word(before: &str, word: &str) -> String {
    let is_secret =
        |name, value| Name::of(name).is_some_and(|it| it.should_mask(value, Context::Command));
    let is_flag = before.starts_with('-') && !before.contains(['=', ' ']);
    // As in `--opts MODEL.API_KEY X`.
    let is_setting = before.bytes().all(|it| it.is_ascii_uppercase() || b"_.".contains(&it));
    if (is_flag || is_setting) && !word.starts_with("--") && is_secret(before, word) {
        return MASK.to_owned();
    }
    if let ("-u" | "--user", Some((user, _))) = (before, word.split_once(':')) {
        return format!("{user}:{MASK}");
    }
    // After `-c` comes a script, in which a value ends at the next space.
    let is_script = is_flag && !before.starts_with("--") && before.ends_with('c');
    if !is_script
        && let Some((name, value)) = word.split_once('=')
        && !name.contains([' ', '?', '{'])
        && is_secret(name, value)
    {
        return format!("{name}={MASK}");
    }
    let (mut masked, mut end) = (String::new(), 0);
    for range in scan::find(word, Context::Command) {
        masked.extend([&word[end..range.start], MASK]);
        end = range.end;
    }
    masked + &word[end..]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In each case, what stands between `«` and `»` is to be masked, and nothing else.
    const SOURCE: &[&str] = &[
        r#"API_KEY = "«abc»""#,
        "get_ipython().run_line_magic('env', 'DB_PASSWORD «abc»')",
        r#"password: str = '«two words»'"#,
        r#"const DB_PASSWORD: &str = "«x»";"#,
        r#"login(token="«hunter2hunter2»", add=True)"#,
        r#"wandb.login(key="«0a1b2c3d4e5f6a7b»")"#,
        r#"os.environ["HF_TOKEN"] = "«x»""#,
        r#"os.environ.setdefault("WANDB_API_KEY", "«x»")"#,
        r#"secret = os.getenv("NAME") or "«fallback»""#,
        r#"api_key = SecretStr("«Zm9vYmFyMTIz»")"#,
        r#"parser.add_argument("--hf-token", type=str, default="«x»")"#,
        r#"run(["train", "--api-key", "«x»", "--fast"])"#,
        r#"{"clientSecret": "«a\"é»", "user": "me"}"#,
        r#"headers = {"Authorization": "«Basic abc»"}"#,
        r#"user, password = "«me»", "«x»""#,
        "SECRET_KEY = (\n    \"«a»\"\n    b'«b»'\n)\nname = 'c'",
        "PRIVATE_KEY = '''«a\nb»'''",
        r#"url = "postgres://me:«p/w:d»@db:5432/x""#,
        r#"get("https://«0123456789abcdef»@host/x?sig=«Ab12Cd34Ef56»&page=2")"#,
        r#"os.system("HF_TOKEN=«x» python a.py --password «y» -v")"#,
        "# export OPENAI_API_KEY=«x»",
        r#"load("«hf_aBcDeFgHiJkLmNoPqRsTuVwXyZaBcDeFgH»")  # «AKIAABCDEFGHIJKLMNOP»"#,
        r#"send("Bearer «abcdefgh12345678»")"#,
        "'-----BEGIN RSA PRIVATE KEY-----\n«MIIEowIBAAKCAQEA»\n-----END RSA PRIVATE KEY-----'",
        r#"api_key: str | None = field(default="«x1»", metadata={"help": "Yours"})"#,
        r#"{"Authorization": "«Bearer »" + "«x»"}; url = "a?api_key=" + "«y»""#,
        r#"password = "«a»" if is_live else "«b»""#,
        "api_key = \\\n    '«x»'",
        r#"flags.DEFINE_string("api_key", "«x»", "Yours"); config.get("password", "«y»")"#,
        r#"connect("UID=u;PWD=«Zm9vYmFy12»"); PWD = "«Zm9vYmFy12»"; PWD = "/home/me/work""#,
        "CONFIG = \"\"\"\ndb:\n  password: «hunter2»\n\"\"\"\nclass A:\n  password: SecretStr\n",
        r#"HTTPBasicAuth("bob", "«x»"); server.login(user, "«y»"); login("«abcd1234»")"#,
        r#"# the users' password="«x»", so don't set secret='«y»'"#,
        r#"word = input("Password: "); f("abc"); print("password: ", x, "api_key=" + k + "abc")"#,
        r###"lang_token = "eng_Latn"; token = "##ing123"; use_auth_token = "False""###,
        r#"keys = self.key(memory); key = "attention_mask"; sort_key = "LengthOfText""#,
        r#"pad_token = "<|endoftext|>"; token = "<unknown>"; tokenizer = "bert-base-uncased""#,
        r#"api_key = os.environ["OPENAI_API_KEY"]; password = getpass("Your password: ")"#,
        r#"f(token=token, api_key=args.api_key, key=lambda x: x, max_tokens=512)"#,
        r#"token_file = "secrets/token.txt"; key = "layers.0.weight"; password = """#,
        r#"url = f"https://{user}:{password}@host:8080/a@b"; auth = f"Bearer {token}""#,
        r#"hf_hub_download_with_a_very_long_name_2("http://host:80/a@b")"#,
    ];

    #[test]
    fn source_loses_its_credentials_and_keeps_its_columns() {
        for case in SOURCE {
            let parts = case.split(['«', '»']).enumerate();
            let stars =
                |part: &str| part.bytes().map(|it| if it == b'\n' { '\n' } else { '*' }).collect();
            let expected: String = parts
                .map(|(at, part)| if at % 2 == 1 { stars(part) } else { part.to_owned() })
                .collect();
            let text = case.replace(['«', '»'], "");
            assert_eq!(mask_source(&text).unwrap_or(text), expected);
            assert_eq!(mask_source(&expected), None);
        }
    }

    #[test]
    fn a_command_loses_its_credentials() {
        for case in [
            "env|WANDB_API_KEY=«a b»|MY_KEY=«x»|PGPASSWORD=«1»|python|t.py|--hf-token|«x»|--lr|1",
            "t.py|--token=«x»|--password|«-x»|+wandb.api_key=«x»|--db|mysql://me:«x»@db/a",
            "sh|-ec|HF_TOKEN=«x» python t.py --api-key '«a b»' --token «y» && wandb login «0123456789abcdef0123»",
            r#"python|-c|login(token="«x»")|--config|{"secret": "«x»", "n": 1}"#,
            "curl|-H|Authorization: «Basic a b»|https://hooks.slack.com/services/«T0/B0/x»",
            "curl|-u|bob:«x»|--opts|MODEL.API_KEY|«x»|SOLVER.LR|1|--api-keys|«a»|«b»|--lr|1",
            "t.py|--use_auth_token=False|--no-token|train.csv|--monitor_key|val_loss",
            "t.py|--max-tokens|512|--eos-token|</s>|--key-dim|64|--token-file|t.txt|--sort-key|n",
            "env|PWD=/work|TOKENIZERS_PARALLELISM=0|t.py|--use-auth-token|--fp16|--two-pass|1",
        ] {
            let parts = case.split(['«', '»']).enumerate();
            let expected: String = parts.map(|(at, part)| [part, MASK][at % 2]).collect();
            let mut words: Vec<_> =
                case.replace(['«', '»'], "").split('|').map(str::to_owned).collect();
            assert_eq!(mask_command(&mut words), case.contains('«'), "{case}");
            assert_eq!(words.join("|"), expected);
            assert!(!mask_command(&mut words), "{case}");
        }
    }

    #[test]
    fn any_cut_of_any_case_keeps_its_length() {
        for text in SOURCE.iter().map(|case| case.replace(['«', '»'], "é")) {
            for (cut, _) in text.char_indices() {
                for part in [&text[..cut], &text[cut..]] {
                    assert_eq!(mask_source(part).map_or(part.len(), |it| it.len()), part.len());
                    mask_command(&mut [part.to_owned()]);
                }
            }
        }
    }
}
