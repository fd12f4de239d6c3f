// Usage: node typescript_app.mjs URL. Runs ADK's TypeScript SDK on its own tables, and saves sessions.json.
import * as adk from "@google/adk";
import { writeFileSync } from "node:fs";
import { z } from "zod";

class Stub extends adk.BaseLlm {
  constructor(answer = "done") {
    super({ model: "stub" });
    this.answer = answer;
  }
  async *generateContentAsync(request) {
    const asked = request.contents.at(-1).parts[0].text;
    const call = { functionCall: { name: asked, args: { cityName: "Oslo" } } };
    const picture = { inlineData: { mimeType: "image/png", data: "+/++/wAB" } };
    const parts = ["save", "pay"].includes(asked) ? [call] : [{ text: this.answer }, picture];
    yield { content: { role: "model", parts }, usageMetadata: { totalTokenCount: 9 }, finishReason: "STOP" };
  }
}

const sessionService = new adk.DatabaseSessionService(process.argv[2]);
const parameters = z.object({ cityName: z.string() });
const save = new adk.FunctionTool({
  name: "save",
  description: "Saves a city.",
  parameters,
  execute: ({ cityName }, context) => {
    for (const key of ["lastCity", "user:homeCity", "app:topCity"]) context.state.set(key, { cityName });
    return { savedCity: cityName };
  },
});
const pay = new adk.FunctionTool({ name: "pay", description: "Pays.", parameters, requireConfirmation: true, execute: () => ({}) });
const pick = adk.node(() => adk.createEvent({ output: { orderId: 0 }, route: "big" }), { name: "pick" });
const fail = adk.node(() => { throw new TypeError("bad input"); }, { name: "fail" });
const agents = {
  chat: new adk.LlmAgent({ name: "desk", model: new Stub(), tools: [save, pay] }),
  flow: new adk.Workflow({ name: "flow", edges: [["START", pick], [pick, { big: fail }]] }),
};

const key = (sessionId) => ({ appName: "shop", userId: "alice", sessionId });
async function turn(sessionId, text) {
  const runner = new adk.Runner({ appName: "shop", agent: agents[sessionId], sessionService });
  for await (const _ of runner.runAsync({ ...key(sessionId), newMessage: { role: "user", parts: [{ text }] } }));
}

for (const sessionId of Object.keys(agents)) await sessionService.createSession(key(sessionId));
await turn("chat", "save");
const session = await sessionService.getSession(key("chat"));
const event = await new adk.LlmSummarizer({ llm: new Stub("Oslo was saved.") }).summarize(session.events);
await sessionService.appendEvent({ session, event });
await turn("chat", "pay");
await turn("flow", "go").catch((error) => { if (!String(error).includes("bad input")) throw error; });

const sessions = await Promise.all(Object.keys(agents).map((id) => sessionService.getSession(key(id))));
writeFileSync("sessions.json", JSON.stringify(sessions));
process.exit(0);
