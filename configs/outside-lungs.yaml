# Findings that show outside the lungs. A model may still see them with the lungs blanked, and that is no shortcut.
- cardiomegaly
- enlarged cardiomediastinum
- effusion
- pleural effusion
- hernia
- fracture
- support devices
