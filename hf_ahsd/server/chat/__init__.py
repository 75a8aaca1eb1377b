"""Each family's way of writing chats: prompts on the way in, reasoning and calls on the way out."""
