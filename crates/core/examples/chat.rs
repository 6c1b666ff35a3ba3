//! Prints the best of eight replies to a message.
//!
//! `cargo run --release -p mkml-core --example chat -- HuggingFaceTB/SmolLM2-360M-Instruct "Who is there?"`

use anyhow::{Result, bail};
use mkml_core::{ChatModel, Conversation, Model, Submission};
use serde_json::json;

#[tokio::main]
async fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [model, message] = &arguments[..] else { bail!("give a model and a message") };
    println!("{}", reply(Model::load(model)?, message).await?);
    Ok(())
}

pub async fn reply(model: Model, message: &str) -> Result<String> {
    let chat = ChatModel::new(model, Submission::default());
    let history = [json!({ "sender": "You", "message": message })];
    let conversation = Conversation::read(&json!({ "bot_name": "Mira", "user_name": "You", "chat_history": history }))?;
    let answer = chat.reply(conversation, Some(1)).await?;
    Ok(answer.candidates[0].reply.text.clone())
}
