// Who may change a job, and look inside it. The server decides; this only says so beforehand.

export const owns = ({ role, user }, job) =>
  role === "admin" || (role === "user" && job.user === user);

/** The sentence for a reader who may not do `what`. */
export function whoMay({ role, user }, job, what) {
  if (role === "viewer" && job.user === user) {
    return `This token is a viewer's. It takes a user's or an administrator's to ${what}.`;
  }
  const owner = job.user && job.user !== "admin" ? `${job.user} and ` : "";
  return `Only ${owner}administrators can ${what}.`;
}
