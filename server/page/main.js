// Starts the page: reads what is stored, connects the views to the state, and draws it.

import { mountComposer } from "./frame/composer.js";
import { mountHeader } from "./frame/header.js";
import { mountNotices } from "./frame/notices.js";
import { mountFigures } from "./frame/panel.js";
import { mountSettings } from "./frame/settings.js";
import { mountSidebar } from "./frame/sidebar.js";
import { mountSides } from "./frame/sides.js";
import { loadDrafts } from "./state/drafts.js";
import { startNavigation } from "./state/navigation.js";
import { saveOnLeaving } from "./state/saving.js";
import { watchServer } from "./state/server.js";
import { loadSettings } from "./state/settings.js";
import { changed } from "./state/state.js";
import { mountTranscript } from "./turns/transcript.js";

loadSettings();
mountSettings();
mountSides();
mountHeader();
mountFigures();
mountNotices();
saveOnLeaving();
watchServer();
changed();

// The composer stays disabled until it is known which conversation it writes to.
await loadDrafts();
await startNavigation();
mountSidebar();
mountTranscript();
mountComposer();
changed();
